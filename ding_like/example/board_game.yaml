# Self-play on a board game of your own: ditask train --config board_game.yaml
algo: ppo
max_env_step: 100000
env:
  id: ding_like.example.envs.nim:Nim
agents:
  self_play:
    every: 5000
    # Against perfect play about half the games can be won: those that the start allows.
    opponents: [random, "ding_like.example.envs.nim:perfect"]
collect:
  n_sample: 1024
learn:
  batch_size: 128
  epochs: 4
  learning_rate: 1e-3
  entropy_weight: 0.02
eval:
  every: 10000
