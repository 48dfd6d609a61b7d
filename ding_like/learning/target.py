"""A target network."""

import copy

from ding_like.learning.weights import FlatWeights
from ding_like.values.tree import Tree


class Target:
    """A copy of the model, in eval mode, whose weights follow the model's with a delay."""

    def __init__(self, weights: FlatWeights) -> None:
        self.model = copy.deepcopy(weights.module).eval()
        self._leading, self._own = weights, FlatWeights(self.model)

    def follow(self, share: float) -> None:
        self._own.move_towards(self._leading, share)

    def dump(self) -> Tree:
        return self._own.by_name(self._own.dump())

    def load(self, dumped: Tree) -> None:
        self._own.load_named(dumped)
