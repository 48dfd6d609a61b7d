"""The base class of algorithms that act on a value for each discrete action."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from ding_like.errors import ConfigError
from ding_like.learning.policy import Policy
from ding_like.model.layers import Array


class EpsilonGreedy(Policy):
    """Takes the legal action with the highest `q`, or with the probability `eps` any legal one."""

    needs_eps = True

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        if not isinstance(self.spaces.action, Discrete):
            raise ConfigError(
                f"{type(self).__name__.removesuffix('Policy')} needs Discrete actions, since it takes the best of a "
                f"list with a value for each action, but the env has {self.spaces.action}. Use PPO for these."
            )
        return {"q": (int(self.spaces.action.n),)}

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.random((steps, 2))

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        if self.spaces.mask:
            legal_so_far = (out["q"] > -np.inf).cumsum(-1)
            at_random = (legal_so_far > noise[:, 1:] * legal_so_far[:, -1:]).argmax(-1)
        else:
            at_random = (noise[:, 1] * out["q"].shape[-1]).astype(np.int64)
        return {"action": np.where(noise[:, 0] < kwargs["eps"], at_random, self.exploit(out))}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = out["q"].argmax(-1)
        return action
