"""What TD3 and the soft actor-critics share: actions between -1 and 1, and a `critic` that values them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor, nn

from ding_like.envs.actions import bounded_components
from ding_like.envs.spaces import action_leaves
from ding_like.errors import ConfigError
from ding_like.learning.objective import Loss, Objective
from ding_like.model.layers import Array


def count_actions(space: Any, algorithm: str) -> int:
    """The size of a Box of actions with finite bounds, or of a Dict or Tuple of those. Any other space is refused."""
    boxes = [leaf.space for leaf in action_leaves(space)]
    if not all(isinstance(box, Box) for box in boxes):
        raise ConfigError(
            f"{algorithm} needs a Box of actions, since its actor follows the critic's slope in each component, "
            f"but the env has {space}. Use PPO for these."
        )
    if not all(bounded_components(box).all() for box in boxes):
        raise ConfigError(
            f"{algorithm} needs finite bounds on its actions, into which a tanh fits them, but the env has {space}. "
            "Give the space bounds, or use PPO."
        )
    return sum(math.prod(box.shape) for box in boxes)


def squash(x: Any) -> Any:
    """The tanh of an array or a tensor."""
    return x.tanh() if isinstance(x, Tensor) else np.tanh(x)


def normal_and_uniform(rng: np.random.Generator, steps: int, actions: int) -> Array:
    """Return normal and uniform noise as `[steps, 2, actions]`. The uniform part is the action during warm-up."""
    drawn = [rng.standard_normal((steps, actions)), rng.uniform(-1, 1, (steps, actions))]
    return np.stack(drawn, 1, dtype=np.float32)


def q_values(model: Any, obs: Any, *action: Tensor) -> list[Tensor]:
    """Return each critic's values `[B, ...]`. `obs` is what the policy's `critic_input` gives."""
    return [q.float() for q in model.critic(obs, *action)]


def critic_then_actor(
    model: Any, learn: Any, losses: tuple[Loss, Loss], then: Callable[[], None], *further: Tensor, every: int = 1
) -> list[Objective]:
    """Return the critic's and the actor's objectives. Shared parts, such as an encoder, train with the critic only."""
    critic: list[nn.Parameter] = list(model.critic.parameters())
    taken = set(critic)
    actor = [*(parameter for parameter in model.parameters() if parameter not in taken), *further]
    return [Objective(losses[0], critic), Objective(losses[1], actor, "actor", every, learn.actor_learning_rate, then)]
