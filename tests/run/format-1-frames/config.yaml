algo: dqn
seed: 0
max_env_step: 16
run_dir: null
env:
  id: tests.toys:Film
  kwargs: {}
  eval_kwargs: {}
  num: 2
  eval_num: 5
  shards: 1
  manager: base
  per_worker: null
  start_timeout: 300.0
  reset_timeout: 120.0
  step_timeout: 60.0
  max_retry: 3
  normalize: false
  clip_reward: null
  info_keys: []
model:
  hidden:
  - 1
  activation: relu
  shared: false
  dueling: false
  encoder: mlp
  rnn: null
  rnn_size: 64
  log_std: 0.0
collect:
  n_sample: 8
  max_policy_lag: 0
  eps:
    start: 1.0
    end: 0.05
    fraction: 0.1
learn:
  device: auto
  threads: 1
  compile: auto
  batch_size: 4
  epochs: 10
  sequence_length: 32
  updates: 1
  learning_rate: 0.0005
  discount: 0.99
  gae_lambda: 0.95
  clip_ratio: 0.2
  entropy_weight: 0.0
  value_weight: 0.5
  max_grad_norm: 10.0
  double_q: true
  target_update: 1000
  tau: 1.0
replay:
  size: 12
  warmup: 8
eval:
  every: 10000
  episodes: 1
  stop_value: null
  lag: 0
  max_episode_steps: 100000
checkpoint:
  every: 100000
log:
  every: 1000
  tensorboard: true
user: {}
