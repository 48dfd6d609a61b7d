"""Rollouts, batches and replay."""

from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.rollout import Rollout

__all__ = ["ReplayBuffer", "Rollout"]
