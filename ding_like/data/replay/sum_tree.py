"""A sum tree that draws indices in proportion to their weights. Each numpy call handles a whole batch."""

import numpy as np
from numpy.typing import NDArray

FAN_OUT = 16
"""A level costs a few numpy calls whatever its width, so the tree is wide and shallow: five levels for a million."""


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[NDArray[np.float64]] = []
        """The levels, from the leaves up. A row holds the children of one node of the next level."""
        while size > 1 or not self._levels:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, places: NDArray[np.intp], weights: NDArray[np.float64] | float) -> None:
        """Set the weights at `places`. Sums are recomputed from their children, so rounding errors do not build up."""
        self.weights[places] = weights
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            places = np.arange(len(level)) if len(level) <= len(places) else places // FAN_OUT
            above.reshape(-1)[places] = level[places].sum(1)

    def find(self, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the indices at which the running sum passes these shares of the total. None has a weight of 0."""
        rest, places, rows = shares * self.total, np.zeros(len(shares), np.intp), np.arange(len(shares))
        sums = np.zeros((len(shares), FAN_OUT + 1))
        for level in reversed(self._levels):
            np.cumsum(level[places], 1, out=sums[:, 1:])
            rest = np.minimum(rest, np.nextafter(sums[:, -1], 0))  # rounding must not pass the last child
            child = (sums[:, 1:] > rest[:, None]).argmax(1)
            rest -= sums[rows, child]
            places = places * FAN_OUT + child
        return places
