# ditask train ppo --config memory.yaml
# With `--set model.rnn=null` it fails: one observation does not tell which way the pole is moving.
max_env_step: 100000
env:
  id: ding_like.example.envs.hidden_speeds:cartpole
  normalize: true
  eval_num: 10
model:
  rnn: lstm
  hidden: [64]
  activation: relu
collect:
  n_sample: 256
learn:
  batch_size: 256
  epochs: 20
  discount: 0.98
  gae_lambda: 0.8
  learning_rate: {start: 1e-3, end: 0}
  clip_ratio: {start: 0.2, end: 0}
# Trained on after it has solved the env, the policy may unlearn it.
eval:
  every: 5000
  episodes: 20
  stop_value: 500
