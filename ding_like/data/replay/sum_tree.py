"""Draws places in proportion to their weights, a whole batch in each numpy call."""

import numpy as np
from numpy.typing import NDArray

FAN_OUT = 16
"""A level costs the same few calls however wide its nodes are, so the tree is shallow: five levels for a million."""


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[NDArray[np.float64]] = []
        """From the leaves up. A row holds the children of one node of the next level."""
        while size > 1 or not self._levels:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, places: NDArray[np.intp], weights: NDArray[np.float64] | float) -> None:
        """Sums are taken anew from their parts, so rounding does not build up."""
        self.weights[places] = weights
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            places = np.arange(len(level)) if len(level) <= len(places) else places // FAN_OUT
            above.reshape(-1)[places] = level[places].sum(1)

    def find(self, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        """The places at which the running sum passes these shares of the total. None of them has a weight of 0."""
        rest, places, rows = shares * self.total, np.zeros(len(shares), np.intp), np.arange(len(shares))
        sums = np.zeros((len(shares), FAN_OUT + 1))
        for level in reversed(self._levels):
            np.cumsum(level[places], 1, out=sums[:, 1:])
            rest = np.minimum(rest, np.nextafter(sums[:, -1], 0))  # or rounding could carry it past the last child
            child = (sums[:, 1:] > rest[:, None]).argmax(1)
            rest -= sums[rows, child]
            places = places * FAN_OUT + child
        return places
