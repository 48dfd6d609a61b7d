# ditask train --config hindsight.yaml
# With `--set replay.hindsight=false` it never finds a reward.
algo: dqn
max_env_step: 150000
env:
  id: ding_like.example.envs.bit_flip:BitFlip
  score_key: is_success
model:
  hidden: [256]
learn:
  batch_size: 128
  discount: 0.9
replay:
  hindsight: true
