"""From a rollout's raw observations and rewards to what the model and the loss see.

The learner alone updates the statistics. They reach the actors in its snapshots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ding_like.envs.spaces import MASK, Spaces
from ding_like.model.layers import Array
from ding_like.tree import Tree

LIMIT = 10.0
"""Normalised values are clipped here."""


class Moments:
    """A running mean and variance. `shift` and `scale` are changed in place, so a captured update follows them."""

    def __init__(self, shape: tuple[int, ...], convert: Callable[[Array], Any]) -> None:
        self._convert = convert
        self.shift, self.scale = convert(np.zeros(shape, np.float32)), convert(np.ones(shape, np.float32))
        self.state: Tree = {"count": 0, "mean": np.zeros(shape), "variance": np.ones(shape)}

    def add(self, rows: Array) -> None:
        """By the pairwise rule of Chan et al. (1979)."""
        if len(rows):
            count, mean, variance = (self.state[key] for key in ("count", "mean", "variance"))
            share, gap = len(rows) / (count + len(rows)), rows.mean(0, np.float64) - mean
            variance = (1 - share) * (variance + share * gap**2) + share * rows.var(0, np.float64)
            self.load(
                {"count": count + len(rows), "mean": np.array(mean + share * gap), "variance": np.array(variance)}
            )

    def load(self, state: Tree) -> None:
        self.state = state
        self.shift[...] = self._convert(np.array(state["mean"], np.float32))
        self.scale[...] = self._convert(np.array((state["variance"] + 1e-8) ** -0.5, np.float32))


class Normalizer:
    def __init__(self, cfg: Any, spaces: Spaces, convert: Callable[[Array], Any] = lambda array: array) -> None:
        """It works on numpy arrays, or on whatever `convert` makes of one."""
        wanted = {True: ("obs", "reward"), False: ()}.get(cfg.env.normalize, (cfg.env.normalize,))
        self._spaces, self._cfg, self._clip = spaces, cfg, cfg.env.clip_reward
        self._leaves = {
            place: Moments(leaf.space.shape, convert)
            for place, leaf in enumerate(spaces.leaves)
            if "obs" in wanted and leaf.dtype.kind == "f" and not (spaces.mask == "obs" and leaf.path == (MASK,))
        }
        self._returns = Moments((), convert) if "reward" in wanted else None
        self._running: Any = 0.0
        """Each env's discounted return so far."""
        self._as_it_is = not self._leaves and not spaces.leaves[0].path
        self.learns = bool(self._leaves or self._returns)

    def observation(self, stored: Any) -> Any:
        """Nested as the env nests it."""
        if self._as_it_is:
            return stored
        values = self._spaces.listed(stored)
        for place, moments in self._leaves.items():
            values[place] = ((values[place] - moments.shift) * moments.scale).clip(-LIMIT, LIMIT)
        return self._spaces.nested(values)

    def reward(self, reward: Any) -> Any:
        """Divided by the deviation of the discounted return. It is not shifted, which would change the task."""
        reward = self._clipped(reward)
        return reward if self._returns is None else (reward * self._returns.scale).clip(-LIMIT, LIMIT)

    def batch(self, batch: Tree) -> Tree:
        steps = {
            "obs": self.observation,
            "next_obs": self.observation,
            "reward": self.reward,
            "nstep_reward": self.reward,
        }
        return batch | {name: step(batch[name]) for name, step in steps.items() if name in batch}

    def update(self, rollout: Tree) -> None:
        """Take in a rollout of `[T, N, ...]` arrays."""
        valid = rollout.get("valid", np.ones(rollout["reward"].shape, bool))
        observations = self._spaces.listed(rollout["obs"])
        for place, moments in self._leaves.items():
            moments.add(observations[place][valid])
        if self._returns is not None:
            returns = self._clipped(rollout["reward"]).astype(np.float64)
            carries = self._cfg.learn.discount * ~(rollout["terminated"] | rollout["truncated"])
            for row, carry in zip(returns, carries, strict=True):
                row += self._running
                self._running = row * carry
            self._returns.add(returns[valid])

    def dump(self) -> Tree:
        """Under `obs`, each leaf's statistics by its place among the leaves."""
        dumped: Tree = {"obs": {str(place): moments.state for place, moments in self._leaves.items()}}
        return dumped if self._returns is None else {**dumped, "return": self._returns.state}

    def load(self, dumped: Tree) -> None:
        for place, moments in self._leaves.items():
            moments.load(dumped["obs"][str(place)])
        if self._returns is not None:
            self._returns.load(dumped["return"])

    def _clipped(self, reward: Any) -> Any:
        return reward if self._clip is None else reward.clip(-self._clip, self._clip)
