"""Shows an env with only a part of its actions, for a policy that knows only that part."""

from typing import Any

import gymnasium as gym
import numpy as np

from ding_like.envs.actions import action_layout, batch_adapter, policy_actions
from ding_like.envs.factory import Recipe
from ding_like.envs.spaces import action_leaves, choices_of
from ding_like.errors import ConfigError


def with_fewer_actions(env_id: str, actions: Any, /, **kwargs: Any) -> Any:
    env: Any = gym.Wrapper(Recipe(env_id, kwargs, training=False).make())
    if not _lies_within(actions, env.action_space):
        raise ConfigError(f"the policy was trained for the actions {actions}, but the env has {env.action_space}")
    env.action_space = actions
    return env


def _lies_within(part: Any, whole: Any) -> bool:
    ours, theirs = action_leaves(part), action_leaves(whole)
    if [(it.path, it.space.shape) for it in ours] != [(it.path, it.space.shape) for it in theirs]:
        return False
    ends = []
    for space in (leaf.space for leaf in ours):
        counts = np.array(choices_of(space))
        flat = (
            np.stack([0 * counts, counts - 1]) if len(counts) else np.outer([-1, 1], np.ones(action_layout(space)[0]))
        )
        ends.append(batch_adapter(space)(flat))
    return bool(policy_actions(whole, ends)[1].all())
