algo: sac
seed: 0
max_env_step: 16
run_dir: null
env:
  id: Pendulum-v1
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
  - 2
  activation: relu
  shared: false
  dueling: true
  encoder: auto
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
  noise: 0.1
learn:
  device: auto
  threads: 1
  compile: auto
  precision: float32
  batch_size: 4
  epochs: 10
  sequence_length: 32
  updates: 1
  learning_rate: 0.001
  actor_learning_rate: null
  discount: 0.99
  gae_lambda: 0.95
  normalize_advantage: true
  clip_ratio: 0.2
  rho_clip: 1.0
  trace_clip: 1.0
  entropy_weight: 0.0
  value_weight: 0.5
  max_grad_norm: null
  double_q: true
  target_update: 1000
  tau: 0.005
  temperature: 1.0
  target_entropy: null
  policy_delay: 2
  target_noise: 0.2
  target_noise_clip: 0.5
replay:
  size: 32
  warmup: 4
  nstep: 3
  prioritized: true
  alpha: 0.6
  beta:
    start: 0.4
    end: 1.0
  on_device: true
eval:
  every: 1000
  episodes: 1
  stop_value: null
  lag: 0
  max_episode_steps: 100000
checkpoint:
  every: 20000
log:
  every: 1000
  tensorboard: false
user: {}
