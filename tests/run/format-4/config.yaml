# crc32 756f87d1
algo: ppo
seed: 0
max_env_step: 1536
run_dir: null
use: []
env:
  id: tests.quizzes:Guess
  kwargs:
    unit: 4000
    offset: 3000
  eval_kwargs: {}
  num: 8
  eval_num: 5
  shards: null
  manager: auto
  per_worker: null
  start_timeout: auto
  reset_timeout: auto
  step_timeout: auto
  restore_timeout: 120.0
  max_retry: 3
  normalize: auto
  take_over_wrappers: true
  clip_reward: null
  score_key: null
  info_keys: []
  step_info_keys: []
model:
  hidden:
  - 8
  actor_hidden: []
  critic_hidden: []
  activation: tanh
  shared: false
  module: null
  encoder: auto
  scale_inputs: true
  rnn: null
  rnn_size: 64
  log_std: 0.0
  dueling: true
collect:
  n_sample: 128
  max_policy_lag: 1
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
  train_mode: false
  batch_size: 48
  epochs: 2
  sequence_length: 32
  updates: 1
  learning_rate: 0.01
  weight_decay: 0.0
  discount: 0.99
  gae_lambda: 0.95
  recompute_advantage: false
  max_grad_norm: 0.5
  normalize_advantage: true
  entropy_weight: 0.0
  value_weight: 0.5
  clip_ratio: 0.2
  max_kl: 0.2
  rho_clip: 1.0
  trace_clip: 1.0
  tau: 1.0
  double_q: true
  target_update: 1000
  actor_learning_rate: null
  temperature: 1.0
  temperature_learning_rate: null
  target_entropy: null
  policy_delay: 2
  target_noise: 0.2
  target_noise_clip: 0.5
replay:
  size: 100000
  warmup: 1000
  nstep: 1
  prioritized: false
  alpha: 0.6
  beta:
    start: 0.4
    end: 1.0
  on_device: true
eval:
  every: 256
  episodes: 2
  sample: false
  stop_value: null
  lag: 0
  max_episode_steps: 100000
checkpoint:
  every: 100000
  every_s: 300.0
log:
  every: 1000
  tensorboard: false
user: {}
