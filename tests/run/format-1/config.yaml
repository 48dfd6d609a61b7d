algo: dqn
seed: 0
max_env_step: 256
run_dir: null
env:
  id: CartPole-v1
  kwargs: {}
  eval_kwargs: {}
  num: 8
  eval_num: 5
  shards: 1
  manager: auto
  per_worker: null
  start_timeout: 300.0
  reset_timeout: 120.0
  step_timeout: 60.0
  max_retry: 3
  normalize: true
  clip_reward: null
  info_keys: []
model:
  hidden:
  - 4
  activation: relu
  shared: false
  dueling: true
  encoder: auto
  rnn: null
  rnn_size: 64
  log_std: 0.0
collect:
  n_sample: 64
  max_policy_lag: 0
  eps:
    start: 1.0
    end: 0.04
    fraction: 0.16
learn:
  device: auto
  threads: 1
  compile: auto
  batch_size: 64
  epochs: 10
  sequence_length: 32
  updates: 3
  learning_rate: 0.001
  discount: 0.99
  gae_lambda: 0.95
  clip_ratio: 0.2
  entropy_weight: 0.0
  value_weight: 0.5
  max_grad_norm: 10.0
  double_q: true
  target_update: 128
  tau: 1.0
replay:
  size: 200
  warmup: 100
eval:
  every: 128
  episodes: 2
  stop_value: null
  lag: 0
  max_episode_steps: 100000
checkpoint:
  every: 100000
log:
  every: 1000
  tensorboard: true
user: {}
