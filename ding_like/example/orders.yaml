# ditask train --config orders.yaml
# Each action has a choice and a quantity. The best return is 100.
algo: ppo
max_env_step: 200000
env:
  id: ding_like.example.envs.orders:Orders
learn:
  learning_rate: {start: 1e-3, end: 0}
  # An order changes nothing beyond its own day.
  discount: 0
