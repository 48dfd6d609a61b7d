"""Stores a rollout in `[T, N, ...]` arrays that are allocated once and written in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ding_like.values.tensors import to_tree, treetensor_module
from ding_like.values.tree import Tree, leaves, map_leaves

treetensor_module()  # imported now, so that forked nodes share it and the first rollout does not wait for it


class Rollout:
    """The `[T, N, ...]` arrays of one rollout, which are filled a step at a time."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.arrays: Tree = {}
        self._tensors: Tree = {}

    def recorder(self, live: Tree) -> Callable[[int], None]:
        """Return a function that stores the current values of the `[N, ...]` arrays in `live` as a given step."""
        pairs = [(kept, now) for (_, kept), (_, now) in zip(leaves(self._allocate(live)), leaves(live), strict=True)]

        def record(step: int) -> None:
            for kept, now in pairs:
                kept[step] = now

        return record

    def put(self, step: int, values: Tree) -> None:
        """Store one step's `[N, ...]` values. A name's first use allocates its array."""
        for name, value in values.items():
            if name not in self.arrays:
                self._allocate({name: value})
            if type(value) is not dict:
                self.arrays[name][step] = value
                continue
            for (_, kept), (_, leaf) in zip(leaves(self.arrays[name]), leaves(value), strict=True):
                kept[step] = leaf

    def head(self, steps: int) -> Tree:
        return map_leaves(lambda array: array[:steps], self.arrays)

    def tree(self, copy: bool = False) -> Any:
        """Return a treetensor tree. Without `copy` it shares the arrays, and is valid until the next rollout begins."""
        return to_tree(map_leaves(lambda array: torch.from_numpy(array.copy()), self.arrays) if copy else self._tensors)

    def _allocate(self, like: Tree) -> Tree:
        new: Tree = map_leaves(
            lambda leaf: np.zeros((self.steps, *leaf.shape), np.float32 if leaf.dtype.kind == "f" else leaf.dtype), like
        )
        self.arrays |= new
        self._tensors |= map_leaves(torch.from_numpy, new)
        return new
