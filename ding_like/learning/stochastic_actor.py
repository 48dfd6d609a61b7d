"""The base class of algorithms that draw their actions from the distribution which the model gives."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ding_like.learning.algorithm import ignoring
from ding_like.learning.distributions import distribution_for
from ding_like.learning.policy import Policy
from ding_like.learning.stock_networks import actor_with_value
from ding_like.model.layers import Array


class StochasticActor(Policy):
    """For every kind of action, with a critic's `value` beside it. `distribution` scores actions for the loss."""

    keeps_logp: ClassVar[bool] = False
    """Whether a rollout has `logp`, each action's log-probability under the weights that chose it."""

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self.distribution = distribution_for(self.spaces)
        return {**self.distribution.outputs, "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_value(self, encoder, self.distribution.size)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self.distribution.noise(rng, steps)

    @ignoring("value")
    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        action, logp = self.distribution.sample(out, noise)
        return {"action": action, "logp": logp} if self.keeps_logp else {"action": action}

    def explore_in_torch(self, out: dict[str, Tensor]) -> dict[str, Tensor]:
        chosen = {"action": (action := self.distribution.draw(out))}
        return chosen | {"logp": self.distribution.score(out, action)[0]} if self.keeps_logp else chosen

    def exploit(self, out: dict[str, Array]) -> Array:
        return self.distribution.mode(out)
