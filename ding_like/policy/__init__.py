"""The algorithms."""

from ding_like.policy.base import Policy
from ding_like.policy.dqn import DQNPolicy
from ding_like.policy.ppo import PPOPolicy

__all__ = ["DQNPolicy", "PPOPolicy", "Policy"]
