"""From a rollout's raw observations and rewards to what the model and the loss see.

The learner alone updates the statistics. They reach the actors in its snapshots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from ding_like.data.batches import as_numpy
from ding_like.envs.spaces import Spaces
from ding_like.model.layers import Array
from ding_like.model.scaler import SMALLEST_VARIANCE, joined_moments
from ding_like.values.tree import Tree

LIMIT = 10.0
"""Normalised values are clipped here."""
_PER_STEP = {"reward", "terminated", "truncated", "valid"}


class Moments:
    """A running mean and variance. `shift` and `scale` are changed in place, so a captured update follows them."""

    def __init__(self, shape: tuple[int, ...], convert: Callable[[Array], Any], in_any_unit: bool = False) -> None:
        """Without `in_any_unit`, a deviation far below 1e-4 counts as 1e-4."""
        self._convert, self._in_any_unit = convert, in_any_unit
        self.shift, self.scale = convert(np.zeros(shape, np.float32)), convert(np.ones(shape, np.float32))
        self.statistics: Tree = {"count": 0, "mean": np.zeros(shape), "variance": np.ones(shape)}

    def add(self, rows: Array | Tensor) -> None:
        if len(rows):
            old, count = (self.statistics["mean"], self.statistics["variance"]), self.statistics["count"] + len(rows)
            mean, variance = joined_moments(len(rows) / count, old, _mean_and_variance(rows))
            self.load({"count": count, "mean": np.array(mean), "variance": np.array(variance)})

    def load(self, state: Tree) -> None:
        self.statistics = state
        self.shift[...] = self._convert(np.array(state["mean"], np.float32))
        variance = state["variance"]
        variance = np.where(variance > SMALLEST_VARIANCE, variance, 1) if self._in_any_unit else variance + 1e-8
        self.scale[...] = self._convert(np.array(variance**-0.5, np.float32))


class Extent:
    """The largest size of a value so far, and in `scale` the factor that brings it to `target`."""

    def __init__(self, target: float, convert: Callable[[Array], Any]) -> None:
        self._target, self._convert = target, convert
        self.scale = convert(np.ones((), np.float32))
        self.statistics: Tree = {"largest": 0.0}

    def add(self, values: Array) -> None:
        if (largest := float(np.abs(values).max(initial=0))) > self.statistics["largest"]:
            self.load({"largest": largest})

    def load(self, state: Tree) -> None:
        self.statistics = state
        self.scale[...] = self._convert(np.array(self._target / (state["largest"] or self._target), np.float32))


class Normalizer:
    def __init__(self, cfg: Any, spaces: Spaces, convert: Callable[[Array], Any] = lambda array: array) -> None:
        """The normaliser works on numpy arrays, or on the type that `convert` turns them into."""
        self._spaces, self._cfg, self._clip = spaces, cfg, cfg.env.clip_reward
        self._leaves = {
            place: Moments(spaces.leaves[place].space.shape, convert, cfg.model.scale_inputs)
            for place in _normalized_places(cfg, spaces)
        }
        self._returns: Moments | Extent | None = None
        if cfg.env.scale_returns_to:
            self._returns = Extent(cfg.env.scale_returns_to, convert)
        elif "reward" in _wanted(cfg, spaces):
            self._returns = Moments((), convert)
        self.running_returns: Any = 0.0
        """Each env's discounted return so far."""
        self._as_it_is = not self._leaves and not spaces.leaves[0].path
        self.learns = bool(self._leaves or self._returns)

    def observation(self, stored: Any) -> Any:
        """Return the normalised observation, nested as the env nests it."""
        return stored if self._as_it_is else self._spaces.nested(self.leaves(stored))

    def leaves(self, stored: Any) -> list[Any]:
        """The normalised observation's leaves."""
        values = self._spaces.listed(stored)
        for place, moments in self._leaves.items():
            values[place] = ((values[place] - moments.shift) * moments.scale).clip(-LIMIT, LIMIT)
        return values

    def reward(self, reward: Any) -> Any:
        """Scale rewards by the discounted return's deviation or extent. Shifting them would change the task."""
        reward = self._clipped(reward)
        if isinstance(self._returns, Extent):
            return reward * self._returns.scale
        return reward if self._returns is None else (reward * self._returns.scale).clip(-LIMIT, LIMIT)

    def batch(self, batch: Tree) -> Tree:
        steps = {
            "obs": self.observation,
            "next_obs": self.observation,
            "reward": self.reward,
            "nstep_reward": self.reward,
            "sequence": self.batch,
        }
        return batch | {name: step(batch[name]) for name, step in steps.items() if name in batch}

    def update(self, rollout: Tree) -> None:
        """Take in a rollout of `[T, N, ...]` arrays or tensors. Observations on a GPU stay there."""
        observations = self._spaces.listed(rollout["obs"])
        rollout = {name: as_numpy(rollout[name]) for name in rollout.keys() & _PER_STEP}
        valid = rollout.get("valid", np.ones(rollout["reward"].shape, bool))
        # After a warm start they stay as they are, since the weights were trained for them.
        for place, moments in () if self._cfg.init_from else self._leaves.items():
            rows = observations[place] if valid.all() else observations[place][valid]
            moments.add(rows.reshape(-1, *moments.shift.shape))  # a row may hold a team
        if self._returns is not None:
            returns = self._clipped(rollout["reward"]).astype(np.float64)
            carries = np.where(valid, self._cfg.learn.discount, 1) * ~(rollout["terminated"] | rollout["truncated"])
            if np.size(self.running_returns) != returns.shape[1]:  # also after a resume with another env.num
                self.running_returns = 0.0
            for row, carry in zip(returns, carries, strict=True):
                row += self.running_returns
                self.running_returns = row * carry
            self._returns.add(returns[valid])

    def dump(self) -> Tree:
        """Return the statistics. Those under `obs` are keyed by the index of the observation's leaf."""
        dumped: Tree = {"obs": {str(place): moments.statistics for place, moments in self._leaves.items()}}
        return dumped if self._returns is None else {**dumped, "return": self._returns.statistics}

    def load(self, dumped: Tree) -> None:
        for place, moments in self._leaves.items():
            moments.load(dumped["obs"][str(place)])
        if self._returns is not None:
            self._returns.load(dumped["return"])

    def _clipped(self, reward: Any) -> Any:
        return reward if self._clip is None else reward.clip(-self._clip, self._clip)


def _mean_and_variance(rows: Array | Tensor) -> tuple[Array, Array]:
    if isinstance(rows, Tensor) and not rows.is_cpu:
        variance, mean = torch.var_mean(rows.double(), 0, correction=0)
        return as_numpy(mean), as_numpy(variance)
    array = as_numpy(rows)
    return array.mean(0, np.float64), array.var(0, np.float64)


def is_normalizing(cfg: Any, spaces: Spaces) -> bool:
    return bool(_wanted(cfg, spaces) or cfg.env.scale_returns_to)


def paths_to_scale(cfg: Any, spaces: Spaces) -> list[tuple[Any, ...]]:
    """The leaves that the stock encoder scales: each Box that the normaliser leaves as it is."""
    if cfg.env.normalize is False or not cfg.model.scale_inputs:
        return []
    done = _normalized_places(cfg, spaces)
    return [leaf.path for place, leaf in enumerate(spaces.leaves) if isinstance(leaf.space, Box) and place not in done]


def _wanted(cfg: Any, spaces: Spaces) -> tuple[str, ...]:
    asked = {True: ("obs", "reward"), False: (), "auto": ()}.get(cfg.env.normalize, (cfg.env.normalize,))
    return (*asked, *spaces.normalized)


def _normalized_places(cfg: Any, spaces: Spaces) -> list[int]:
    return [
        place
        for place, leaf in enumerate(spaces.leaves if "obs" in _wanted(cfg, spaces) else ())
        if leaf.dtype.kind == "f" and not spaces.is_mask(leaf)
    ]
