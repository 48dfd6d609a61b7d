"""Whole pipelines to copy. Run one with `python ppo.py`, or with `ditask --main ppo.main --parallel-workers 4`."""
