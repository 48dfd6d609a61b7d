"""Rollouts, batches and replay."""

from ding_like.data.replay import ReplayBuffer

__all__ = ["ReplayBuffer"]
