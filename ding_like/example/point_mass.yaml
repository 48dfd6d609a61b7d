# ditask train --config point_mass.yaml
# 4,096 copies of an env of tensors. For a GPU, add --set env.kwargs.device=cuda
algo: ppo
max_env_step: 4000000
env:
  id: ding_like.example.envs.point_mass:PointMass
  num: 4096
  eval_num: 100
collect:
  n_sample: 65536
learn:
  batch_size: 8192
  epochs: 4
  learning_rate: 2e-3
  discount: 0.95
eval:
  every: 1000000
  episodes: 100
checkpoint:
  every: null
