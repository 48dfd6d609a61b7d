"""The spaces that ding_like trains on, and the way from a policy's actions to an env's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from numpy.typing import NDArray

from ding_like.errors import ConfigError


@dataclass(frozen=True)
class Spaces:
    observation: Any
    action: Any

    def __post_init__(self) -> None:
        if not isinstance(self.observation, Box | Discrete):
            raise ConfigError(
                f"the observation space {self.observation} is not supported: it must be a Box or Discrete. "
                "gymnasium.wrappers.FlattenObservation makes it a Box."
            )
        continuous = isinstance(self.action, Box) and self.action.dtype.kind == "f"
        if not (continuous or isinstance(self.action, Discrete)):
            raise ConfigError(
                f"the action space {self.action} is not supported: it must be Discrete or a Box of floats"
            )

    def empty_observations(self, *lead: int) -> NDArray[Any]:
        """Floats are kept as float32, and integers as they are."""
        dtype = self.observation.dtype
        return np.zeros((*lead, *self.observation.shape), np.float32 if dtype.kind == "f" else dtype)

    def describe(self) -> dict[str, Any]:
        return {"observation": _describe(self.observation), "action": _describe(self.action)}


def action_adapter(space: Space[Any]) -> Callable[[NDArray[Any]], Sequence[Any]]:
    """Turns a policy's batch of actions into a legal action for each env.

    A policy counts discrete actions from 0. Its continuous actions are flat, and -1 to 1 spans a bounded component.
    """
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda actions: (actions + start if start else actions).tolist()
    assert isinstance(space, Box)
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    # Some envs write "unbounded" as the largest float.
    bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    first, last = np.where(bounded, low, -1), np.where(bounded, high, 1)
    middle, radius = (first + last) / 2, (last - first) / 2

    def adapt(actions: NDArray[Any]) -> list[Any]:
        scaled = np.minimum(np.maximum(middle + radius * actions, low), high).astype(space.dtype)
        return [row.reshape(space.shape) for row in scaled]

    return adapt


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    return {"kind": "Box", "low": space.low, "high": space.high}
