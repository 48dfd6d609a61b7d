"""The random numbers with which a collector explores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ding_like.config import generator
from ding_like.learning import Array

_STEPS_A_DRAW = 128
"""Short rollouts share one draw, since a draw costs a call for each env."""


class Noise:
    """A stream for each env, which depends only on the run's seed, `run` and the env's index."""

    def __init__(self, policy: Any, envs: range, run: int) -> None:
        self._policy = policy
        self._rngs = {env: generator(policy.cfg.seed, "exploration", env, run) for env in envs}
        self._draw(0, 0)

    def take(self, step: int, steps: int) -> Array:
        """The `[steps, N, ...]` noise from the envs' step `step` on."""
        if not 0 <= step - self._first <= len(self._drawn) - steps:
            self._draw(step, -(-_STEPS_A_DRAW // steps) * steps)
        return self._drawn[step - self._first :][:steps]

    def load_states(self, saved: Sequence[dict[str, Any]]) -> None:
        """Take this node's envs from the `state` of any number of nodes."""
        for state in saved:
            for env in self._rngs.keys() & state["rngs"].keys():
                self._rngs[env].bit_generator.state = state["rngs"][env]
        if saved:
            self._draw(saved[0]["step"], saved[0]["steps"])

    def _draw(self, step: int, steps: int) -> None:
        rngs, self._first = self._rngs, step
        self.state = {"step": step, "steps": steps, "rngs": {env: rng.bit_generator.state for env, rng in rngs.items()}}
        self._drawn = np.stack([self._policy.noise(rng, steps) for rng in rngs.values()], 1) if steps else np.zeros(0)
