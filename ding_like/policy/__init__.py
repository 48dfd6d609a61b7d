"""The algorithms."""

from ding_like.learning.agents.policies import Policies
from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.policy.a2c import A2CPolicy
from ding_like.policy.bc import BCPolicy
from ding_like.policy.crossq import CrossQPolicy
from ding_like.policy.dqn import DQNPolicy
from ding_like.policy.impala import IMPALAPolicy
from ding_like.policy.iql import IQLPolicy
from ding_like.policy.mappo import MAPPOPolicy
from ding_like.policy.ppo import PPOPolicy
from ding_like.policy.pqn import PQNPolicy
from ding_like.policy.qmix import QMIXPolicy
from ding_like.policy.qrdqn import QRDQNPolicy
from ding_like.policy.rainbow import RainbowPolicy
from ding_like.policy.sac import SACPolicy
from ding_like.policy.td3 import TD3Policy
from ding_like.policy.td3bc import TD3BCPolicy
from ding_like.policy.tqc import TQCPolicy

__all__ = [
    "A2CPolicy",
    "BCPolicy",
    "CrossQPolicy",
    "DQNPolicy",
    "IMPALAPolicy",
    "IQLPolicy",
    "MAPPOPolicy",
    "Objective",
    "PPOPolicy",
    "PQNPolicy",
    "Policies",
    "Policy",
    "QMIXPolicy",
    "QRDQNPolicy",
    "RainbowPolicy",
    "SACPolicy",
    "TD3BCPolicy",
    "TD3Policy",
    "TQCPolicy",
]
