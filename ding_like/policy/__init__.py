"""The algorithms."""

from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.policy.a2c import A2CPolicy
from ding_like.policy.dqn import DQNPolicy
from ding_like.policy.impala import IMPALAPolicy
from ding_like.policy.ppo import PPOPolicy
from ding_like.policy.sac import SACPolicy
from ding_like.policy.td3 import TD3Policy

__all__ = ["A2CPolicy", "DQNPolicy", "IMPALAPolicy", "Objective", "PPOPolicy", "Policy", "SACPolicy", "TD3Policy"]
