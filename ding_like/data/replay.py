"""Experience replay."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.errors import ConfigError, PipelineError
from ding_like.tensors import as_array, to_dict
from ding_like.tree import Tree, leaves, map_leaves


class ReplayBuffer:
    """A ring of arrays, one for each field, that holds the latest `size` transitions.

    The first push allocates it, so it takes memory only on the node that learns.
    """

    def __init__(self, size: int) -> None:
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"ReplayBuffer takes a number of transitions, such as cfg.replay.size, not {size!r:.80}")
        self.size = size
        self._tree: Tree = {}
        self._pushed = 0
        self._arrays: list[NDArray[Any]] = []
        self.before_overwriting: Callable[[int], None] | None = None

    def __len__(self) -> int:
        return min(self._pushed, self.size)

    @property
    def held(self) -> range:
        """Which transitions it holds, counted from the first that was ever pushed."""
        return range(self._pushed - len(self), self._pushed)

    @property
    def row_bytes(self) -> int:
        return sum(array[0].nbytes for array in self._arrays)

    def rows(self, start: int, stop: int) -> Tree:
        """A copy of some of `held`, as arrays."""
        return map_leaves(lambda array: array.take(np.arange(start, stop) % self.size, axis=0), self._tree)

    def put_back(self, start: int, rows: Tree) -> None:
        """What `rows` gave."""
        self._pushed = start
        self.push(map_leaves(lambda array: torch.from_numpy(array[:, None]), rows))

    def push(self, trajectories: Any) -> None:
        """Add a tree of `[T, N, ...]` tensors, earlier steps first. Rows that are not `valid` stay out."""
        tree = to_dict(trajectories)
        valid = tree.pop("valid", None)
        if not self._tree:
            self._allocate(tree)
        named = [(name, as_array(leaf)) for name, leaf in leaves(tree)]
        steps, envs = named[0][1].shape[:2]
        if [(name, values.shape) for name, values in named] != [
            (name, (steps, envs, *shape)) for name, shape in self._shapes
        ]:
            shapes = {name: values.shape for name, values in named}
            raise PipelineError(f"the replay holds steps of {dict(self._shapes)}, but got [T, N, ...] of {shapes}")
        count, start, new = steps * envs, self._pushed % self.size, [values for _, values in named]
        if valid is not None and (real := int(np.count_nonzero(valid := as_array(valid)))) < count:
            count, new = real, [values[valid] for values in new]
        if (wait := self.before_overwriting) is not None:
            wait(self._pushed + count - self.size)
        place: Any = slice(start, start + count)
        dropped = max(count - self.size, 0)
        if start + count > self.size:
            place = np.arange(start + dropped, start + count) % self.size
        for array, values in zip(self._arrays, new, strict=True):
            array[place] = values.reshape(count, *array.shape[1:])[dropped:]
        self._pushed += count

    def sample(self, count: int, rng: np.random.Generator) -> Tree:
        """`count` transitions as a dict of tensors, drawn uniformly with replacement."""
        if not self._pushed:
            raise PipelineError("the replay is empty, so there is nothing to sample")
        rows = (rng.random(count) * len(self)).astype(np.intp)  # a third of the cost of rng.integers
        return map_leaves(lambda array: torch.from_numpy(array.take(rows, axis=0)), self._tree)

    def _allocate(self, tree: Tree) -> None:
        def ring(leaf: torch.Tensor) -> NDArray[Any]:
            return np.empty((self.size, *leaf.shape[2:]), leaf.numpy(force=True).dtype)

        try:
            self._tree = map_leaves(ring, tree)
        except (MemoryError, ValueError) as error:
            raise ConfigError(f"a replay of {self.size:,} steps is too large ({error}). Lower replay.size.") from None
        self._arrays = [array for _, array in leaves(self._tree)]
        self._shapes = [(name, array.shape[1:]) for name, array in leaves(self._tree)]
