"""Prioritised sampling (Schaul et al., 2016). The priorities are kept outside the replay's storage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.ring import Ring
from ding_like.data.replay.sum_tree import SumTree

FLOOR = 1e-6
"""Added to each error, so that every transition can be drawn again."""


class Priorities:
    """A transition's priority is `(|td_error| + FLOOR) ** alpha`. A new transition gets the highest priority so far."""

    def __init__(self, size: int) -> None:
        self._size, self._tree = size, SumTree(size)
        self._highest, self._seen = 1.0, 0

    def draw(
        self, ring: Ring, size: int, count: int, beta: float, rng: np.random.Generator
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return `[count, size]` row indices, and importance weights scaled so that each minibatch's largest is 1."""
        if self._seen < ring.held.start:  # none of the rows that it knows is left
            self._tree = SumTree(self._size)
        if self._seen < ring.held.stop:
            self._tree.set(ring.places(max(self._seen, ring.held.start), ring.held.stop), self._highest)
            self._seen = ring.held.stop
        shares = (np.arange(size) + rng.random((count, size))) / size  # one draw from each equal slice of the total
        places = self._tree.find(shares.ravel()).reshape(count, size)
        priorities = self._tree.weights[places]
        return places, ((priorities.min(1, keepdims=True) / priorities) ** beta).astype(np.float32)

    def update(self, places: NDArray[np.intp], errors: NDArray[np.float32], alpha: float) -> None:
        priorities = (np.abs(np.nan_to_num(errors), dtype=np.float64) + FLOOR) ** alpha
        self._tree.set(places.ravel(), priorities.ravel())
        self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        weights = self._tree.weights[: min(self._seen, self._size)].copy()
        return {"priorities": weights, "highest": self._highest, "seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.set(np.arange(len(state["priorities"])), state["priorities"])
        self._highest, self._seen = state["highest"], state["seen"]
