"""How a soft actor-critic acts, and takes expectations under its policy, for each kind of action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_like.learning.distributions import Categorical, squashed_sample
from ding_like.learning.losses import of_action
from ding_like.learning.q_critic import normal_and_uniform, q_values, squash
from ding_like.learning.returns import aligned_with
from ding_like.model.layers import Array

LOG_STD_RANGE = -20, 2
_ENTROPY_SHARE, _HIGHEST_SHARE = 0.3, 0.98
"""Of a uniform choice's entropy: the default target, and the most that a temperature can be asked to reach."""


class SquashedGaussian:
    """Continuous actions. An expectation is estimated from one sample, through which the gradient flows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.outputs: dict[str, tuple[int, ...]] = {"mean": (size,), "log_std": (size,)}
        self.value_shape: tuple[int, ...] = ()

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return normal_and_uniform(rng, steps, self.size)

    def explore(self, out: Mapping[str, Array], noise: Array, at_random: bool) -> Array:
        if at_random:
            return noise[:, 1]
        action: Array = np.tanh(out["mean"] + np.exp(out["log_std"].clip(*LOG_STD_RANGE)) * noise[:, 0])
        return action

    def mode(self, out: Mapping[str, Array]) -> Array:
        action: Array = squash(out["mean"])
        return action

    def draw(self, out: Mapping[str, Tensor]) -> Tensor:
        return self.candidates(out)[0]

    def candidates(self, out: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The actions over which `average` goes, and their log-probabilities."""
        return squashed_sample(out["mean"], out["log_std"].clamp(*LOG_STD_RANGE), torch.randn_like(out["mean"]))

    def values(self, model: Any, obs: Any, action: Tensor) -> list[Tensor]:
        """Each critic's values for the candidates, or for stored actions, which `taken` then picks."""
        return q_values(model, obs, action)

    def taken(self, values: Tensor, action: Tensor) -> Tensor:
        return values

    def average(self, values: Tensor, logp: Tensor) -> Tensor:
        return values

    def target_entropy(self, out: Mapping[str, Tensor], asked: float | None) -> Tensor | float:
        return -self.size if asked is None else asked


class SoftCategorical(Categorical):
    """Discrete actions (Christodoulou, 2019). A critic rates all of them, so an expectation is exact."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.value_shape = (size,)

    def explore(self, out: Mapping[str, Array], noise: Array, at_random: bool) -> Array:
        logits = np.where(out["logits"] > -np.inf, 0, -np.inf) if at_random else out["logits"]
        action: Array = (logits + noise).argmax(-1)
        return action

    def candidates(self, out: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Every action is a candidate, so the first result only keeps a place. -inf would make 0 * -inf a NaN."""
        return out["logits"].argmax(-1), out["logits"].log_softmax(-1).clamp(min=-1e4)

    def values(self, model: Any, obs: Any, action: Tensor) -> list[Tensor]:
        return q_values(model, obs)

    def taken(self, values: Tensor, action: Tensor) -> Tensor:
        return of_action(values, action)

    def average(self, values: Tensor, logp: Tensor) -> Tensor:
        weighted: Tensor = aligned_with(values, logp.exp()) * values
        return weighted.sum(1)

    def target_entropy(self, out: Mapping[str, Tensor], asked: float | None) -> Tensor | float:
        uniform = (out["logits"] > -np.inf).float().sum(-1).log().mean()
        return _ENTROPY_SHARE * uniform if asked is None else (_HIGHEST_SHARE * uniform).clamp(max=asked)
