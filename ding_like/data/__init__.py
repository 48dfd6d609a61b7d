"""Rollouts, batches and replay."""

from ding_like.data.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
