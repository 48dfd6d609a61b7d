# ditask train --config memory_sac.yaml
# The actor and the critics each have an LSTM. With `--set model.rnn=null` it fails.
algo: sac
max_env_step: 30000
env:
  id: ding_like.example.envs.hidden_speeds:pendulum
model:
  rnn: lstm
  rnn_size: 32
  hidden: [128, 128]
learn:
  learning_rate: 1e-3
  updates: 2
  tau: 0.01
eval:
  every: 2000
