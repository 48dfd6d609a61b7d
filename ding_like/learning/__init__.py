"""What all algorithms share: acting, the update step, returns, losses and the export."""

from ding_like.learning.actor import Actor
from ding_like.learning.advantages import training_rows
from ding_like.learning.distributions import distribution_for, squashed_sample
from ding_like.learning.env_shares import collector_envs
from ding_like.learning.evaluation import evaluate, evaluator_envs, summarize
from ding_like.learning.learner import Learner
from ding_like.learning.losses import Measured, actor_critic_loss, advantages_in, q_loss
from ding_like.learning.q_critic import count_actions, critic_then_actor, normal_and_uniform, q_values, squash
from ding_like.learning.returns import by_step, gae, vtrace
from ding_like.learning.rollout_loop import RolloutLoop
from ding_like.learning.stock_networks import actor_with_q, actor_with_value
from ding_like.learning.target import Target
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.model.networks import QNetwork
from ding_like.values.tree import Tree

__all__ = [
    "Actor",
    "Array",
    "FlatWeights",
    "Learner",
    "Measured",
    "QNetwork",
    "RolloutLoop",
    "Target",
    "Tree",
    "actor_critic_loss",
    "actor_with_q",
    "actor_with_value",
    "advantages_in",
    "by_step",
    "collector_envs",
    "count_actions",
    "critic_then_actor",
    "distribution_for",
    "evaluate",
    "evaluator_envs",
    "gae",
    "normal_and_uniform",
    "q_loss",
    "q_values",
    "squash",
    "squashed_sample",
    "summarize",
    "training_rows",
    "vtrace",
]
