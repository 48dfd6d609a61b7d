"""What all algorithms share: acting, the update step, returns, losses and the export."""

from ding_like.learning.actor import Actor
from ding_like.learning.advantages import training_rows
from ding_like.learning.agents.players import Players
from ding_like.learning.agents.policies import Policies
from ding_like.learning.agents.ratings import Ratings
from ding_like.learning.algorithm import ignoring
from ding_like.learning.device_loop import DeviceLoop, why_on_host
from ding_like.learning.distributions import distribution_for, squashed_sample
from ding_like.learning.env_shares import collector_envs
from ding_like.learning.epsilon_greedy import EpsilonGreedy
from ding_like.learning.evaluation import evaluate, evaluator_envs, returns_by_agent, summarize
from ding_like.learning.learner import Learner
from ding_like.learning.losses import (
    Measured,
    actor_critic_loss,
    advantages_in,
    mean_by_importance,
    of_action,
    projected,
    q_loss,
    quantile_huber,
)
from ding_like.learning.modes import evaluating
from ding_like.learning.q_critic import count_actions, critic_then_actor, normal_and_uniform, q_values, squash
from ding_like.learning.recorded import Recorded
from ding_like.learning.returns import by_step, gae, vtrace
from ding_like.learning.rollout_loop import RolloutLoop
from ding_like.learning.soft_actor import ActorWithCritics, SoftActor
from ding_like.learning.stochastic_actor import StochasticActor
from ding_like.learning.stock_networks import actor_alone, actor_with_q, actor_with_value, state_value_for
from ding_like.learning.target import Target
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array, Noisy
from ding_like.model.mixer import Mixer
from ding_like.model.q_networks import NoisyCategoricalNetwork, QNetwork, QuantileNetwork, with_layer_norm
from ding_like.model.renorm import BatchRenorm, RenormMlp
from ding_like.values.tree import Tree

__all__ = [
    "Actor",
    "ActorWithCritics",
    "Array",
    "BatchRenorm",
    "DeviceLoop",
    "EpsilonGreedy",
    "FlatWeights",
    "Learner",
    "Measured",
    "Mixer",
    "Noisy",
    "NoisyCategoricalNetwork",
    "Players",
    "Policies",
    "QNetwork",
    "QuantileNetwork",
    "Ratings",
    "Recorded",
    "RenormMlp",
    "RolloutLoop",
    "SoftActor",
    "StochasticActor",
    "Target",
    "Tree",
    "actor_alone",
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
    "evaluating",
    "evaluator_envs",
    "gae",
    "ignoring",
    "mean_by_importance",
    "normal_and_uniform",
    "of_action",
    "projected",
    "q_loss",
    "q_values",
    "quantile_huber",
    "returns_by_agent",
    "squash",
    "squashed_sample",
    "state_value_for",
    "summarize",
    "training_rows",
    "vtrace",
    "why_on_host",
    "with_layer_norm",
]
