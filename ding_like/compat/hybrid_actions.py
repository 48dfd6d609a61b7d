"""DI-engine's hybrid action: a dict with the discrete `action_type` and the continuous `action_args`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from ding_like.compat.helpers import affine_transform
from ding_like.envs.spaces import parts_of
from ding_like.errors import ConfigError

TYPE, ARGS = "action_type", "action_args"


def hybrid_parts(space: Any) -> tuple[Discrete[Any], Box]:
    """The one Discrete and the one Box of a Dict or Tuple, whatever their names and order."""
    parts = sorted(parts_of(space).values(), key=lambda part: isinstance(part, Box))
    if [type(part) for part in parts] != [Discrete, Box]:
        raise ConfigError(
            f"a hybrid action has one Discrete and one Box, but the env has {space}. "
            "The native PPO takes any Dict or Tuple: docs/envs.md."
        )
    return parts[0], parts[1]


def in_form_of(space: Any, action: Mapping[str, Any], scale: bool) -> Any:
    """The hybrid action as a gym env with `space` takes it. With `scale`, -1 to 1 spans the Box."""
    box, choice, args = hybrid_parts(space)[1], np.asarray(action[TYPE]).item(), action[ARGS]
    if scale:
        args = affine_transform(args, min_val=box.low, max_val=box.high)
    values = {key: args if part is box else choice for key, part in parts_of(space).items()}
    return values if isinstance(space, Dict) else tuple(values.values())
