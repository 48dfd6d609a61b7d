# ditask train --config memory_dqn.yaml
# DQN learns from sequences of the replay. With `--set model.rnn=null` it fails.
algo: dqn
max_env_step: 100000
env:
  id: ding_like.example.envs.hidden_speeds:cartpole
  eval_num: 10
model:
  rnn: lstm
  hidden: [64]
  actor_hidden: [64]
  critic_hidden: [64]
replay:
  nstep: 3
eval:
  every: 2500
  episodes: 20
  stop_value: 500
