"""The stock reinforcement-learning middleware."""

from ding_like.framework.middleware.advantage import gae_estimator
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.framework.middleware.base_trainer import Trainer
from ding_like.framework.middleware.checkpoints import Checkpoints
from ding_like.framework.middleware.collector import StepCollector
from ding_like.framework.middleware.evaluator import interaction_evaluator
from ding_like.framework.middleware.exploration import eps_greedy_handler
from ding_like.framework.middleware.for_policy import for_policy
from ding_like.framework.middleware.logger import online_logger
from ding_like.framework.middleware.offline import OfflineLearner
from ding_like.framework.middleware.opponents import opponent_handler
from ding_like.framework.middleware.pusher import data_pusher
from ding_like.framework.middleware.saver import CkptSaver
from ding_like.framework.middleware.termination import termination_checker
from ding_like.framework.middleware.trainers import OffPolicyLearner, multistep_trainer

__all__ = [
    "BaseMiddleware",
    "Checkpoints",
    "CkptSaver",
    "OffPolicyLearner",
    "OfflineLearner",
    "StepCollector",
    "Trainer",
    "data_pusher",
    "eps_greedy_handler",
    "for_policy",
    "gae_estimator",
    "interaction_evaluator",
    "multistep_trainer",
    "online_logger",
    "opponent_handler",
    "termination_checker",
]
