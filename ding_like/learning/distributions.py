"""A stochastic policy's distribution for each kind of action space.

Actions are sampled in numpy, and scored in torch. `draw` samples in torch, for an export.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary
from torch import Tensor
from torch.nn import functional as F

from ding_like.envs.spaces import Spaces
from ding_like.model.layers import Array

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_row_numbers = lru_cache(maxsize=8)(np.arange)


def distribution_for(spaces: Spaces) -> "Gaussian | Categorical | Components | Hybrid":
    """The action distribution, with `outputs`, `size`, `noise`, `sample`, `mode` and `score`."""
    if isinstance(spaces.action, Discrete):
        return Categorical(*spaces.choices)
    if spaces.choices and spaces.continuous:
        return Hybrid(spaces.choices, spaces.continuous)
    if spaces.choices:
        return Components(spaces.choices, binary=isinstance(spaces.action, MultiBinary))
    return Gaussian(spaces.continuous)


class Gaussian:
    def __init__(self, size: int) -> None:
        self.size = size
        self.outputs: dict[str, tuple[int, ...]] = {"mean": (size,), "log_std": (size,)}

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.standard_normal((steps, self.size), np.float32)

    def sample(self, out: Mapping[str, Array], noise: Array) -> tuple[Array, Array]:
        """The actions, and their log-probabilities."""
        action = out["mean"] + np.exp(out["log_std"]) * noise
        return action, -(0.5 * noise * noise + out["log_std"] + _HALF_LOG_2PI).sum(-1)

    def mode(self, out: Mapping[str, Array]) -> Array:
        return out["mean"]

    def draw(self, out: Mapping[str, Tensor]) -> Tensor:
        return out["mean"] + out["log_std"].exp() * torch.randn_like(out["mean"])

    def score(self, out: Mapping[str, Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's log-probability `[B]`, and the mean entropy. `log_std` is `[B, A]` or `[A]`."""
        z = (action - out["mean"]) * (-out["log_std"]).exp()
        normaliser = out["log_std"].sum(-1) + self.size * _HALF_LOG_2PI
        return -0.5 * (z * z).sum(-1) - normaliser, normaliser.mean() + 0.5 * self.size


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tanh of a Gaussian sample `[B, A]` and its log-probability `[B]`, both with a gradient."""
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh²), which holds where tanh rounds to 1
    return raw.tanh(), -(0.5 * noise * noise + log_std + _HALF_LOG_2PI + log_slope).sum(-1)


def _gumbel_like(logits: Tensor) -> Tensor:
    return -(-torch.rand_like(logits).clamp(1e-20, 1 - 1e-7).log()).log()


class Categorical:
    def __init__(self, size: int) -> None:
        self.size = size
        self.outputs: dict[str, tuple[int, ...]] = {"logits": (size,)}

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.gumbel(size=(steps, self.size)).astype(np.float32)

    def sample(self, out: Mapping[str, Array], noise: Array) -> tuple[Array, Array]:
        logits = out["logits"]
        action = (logits + noise).argmax(-1)
        return action, logits[_row_numbers(len(action)), action] - np.logaddexp.reduce(logits, -1)

    def mode(self, out: Mapping[str, Array]) -> Array:
        action: Array = out["logits"].argmax(-1)
        return action

    def draw(self, out: Mapping[str, Tensor]) -> Tensor:
        return (out["logits"] + _gumbel_like(out["logits"])).argmax(-1)

    def score(self, out: Mapping[str, Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        log_p = out["logits"].log_softmax(-1)
        # An action that is ruled out has -inf, and 0 * -inf is NaN.
        entropy = (log_p.exp() * log_p.clamp(min=-1e4)).sum() / -len(log_p)
        return log_p.gather(-1, action.unsqueeze(-1)).squeeze(-1), entropy


class Components:
    """Independent categoricals, padded to the widest. A binary one has a single logit, that of 1 against 0."""

    def __init__(self, choices: tuple[int, ...], binary: bool) -> None:
        self.size = len(choices) if binary else sum(choices)
        self.outputs: dict[str, tuple[int, ...]] = {"logits": (self.size,)}
        self._choices, self._binary, self._each = choices, binary, Categorical(max(choices))
        self._real = np.arange(max(choices)) < np.array(choices)[:, None]
        self._places = np.cumsum([0, *choices[:-1]])[:, None] + np.arange(max(choices)) * self._real
        """Each component's logits. The padding repeats the first, so it never wins."""

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.gumbel(size=(steps, *self._real.shape))

    def sample(self, out: Mapping[str, Array], noise: Array) -> tuple[Array, Array]:
        action, logp = self._each.sample(self._rows(out["logits"]), noise.reshape(-1, self._each.size))
        return action.reshape(len(noise), -1), logp.reshape(len(noise), -1).sum(-1)

    def mode(self, out: Mapping[str, Array]) -> Array:
        action: Array = (out["logits"] > 0) * 1 if self._binary else out["logits"][:, self._places].argmax(-1)
        return action

    def draw(self, out: Mapping[str, Tensor]) -> Tensor:
        logits = out["logits"]
        if self._binary:
            return (torch.rand_like(logits) < logits.sigmoid()).long()
        return (logits + _gumbel_like(logits))[:, self._places].argmax(-1)

    def score(self, out: Mapping[str, Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        logits, widest = out["logits"], self._each.size
        if self._binary:
            logits = F.pad(logits.unsqueeze(-1), (1, 0))
        elif not self._real.all():
            parts = logits.split(list(self._choices), -1)
            logits = torch.cat([F.pad(part, (0, widest - part.shape[-1]), value=-math.inf) for part in parts], -1)
        logp, entropy = self._each.score({"logits": logits.reshape(len(action), -1, widest)}, action)
        return logp.sum(-1), entropy

    def _rows(self, logits: Array) -> dict[str, Array]:
        """A row for each component of each env."""
        padded = np.full((len(logits), *self._real.shape), 0 if self._binary else -np.inf, np.float32)
        if self._binary:
            padded[..., 1] = logits
        else:
            padded[:, self._real] = logits
        return {"logits": padded.reshape(-1, self._each.size)}


class Hybrid:
    """Discrete components and continuous ones, all independent. An action has them in that order, as floats."""

    def __init__(self, choices: tuple[int, ...], continuous: int) -> None:
        self._discrete, self._gaussian = Components(choices, binary=False), Gaussian(continuous)
        self.size = self._discrete.size + continuous
        self.outputs: dict[str, tuple[int, ...]] = self._discrete.outputs | self._gaussian.outputs
        self._split = -continuous

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        parts = self._discrete.noise(rng, steps).reshape(steps, -1), self._gaussian.noise(rng, steps)
        return np.concatenate(parts, 1, dtype=np.float32)

    def sample(self, out: Mapping[str, Array], noise: Array) -> tuple[Array, Array]:
        choices, logp = self._discrete.sample(out, noise[:, : self._split])
        amounts, further = self._gaussian.sample(out, noise[:, self._split :])
        return _side_by_side(choices, amounts), logp + further

    def mode(self, out: Mapping[str, Array]) -> Array:
        action: Array = _side_by_side(self._discrete.mode(out), self._gaussian.mode(out))
        return action

    def draw(self, out: Mapping[str, Tensor]) -> Tensor:
        action: Tensor = _side_by_side(self._discrete.draw(out), self._gaussian.draw(out))
        return action

    def score(self, out: Mapping[str, Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        logp, entropy = self._discrete.score(out, action[:, : self._split].long())
        further = self._gaussian.score(out, action[:, self._split :])
        return logp + further[0], entropy + further[1]


def _side_by_side(choices: Any, amounts: Any) -> Any:
    if isinstance(amounts, Tensor):
        return torch.cat([choices.to(amounts.dtype), amounts], 1)
    return np.concatenate([choices, amounts], 1, dtype=np.float32)
