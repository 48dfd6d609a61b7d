"""Experience replay."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.errors import ConfigError, PipelineError
from ding_like.tensors import to_dict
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
        self._arrays: dict[str, NDArray[Any]] = {}
        self._pushed = 0

    def __len__(self) -> int:
        return min(self._pushed, self.size)

    def push(self, trajectories: Any) -> None:
        """Add a tree of `[T, N, ...]` tensors, earlier steps first."""
        rows = map_leaves(lambda leaf: leaf.numpy(force=True).reshape(-1, *leaf.shape[2:]), to_dict(trajectories))
        if not self._tree:
            self._allocate(rows)
        new = dict(leaves(rows))
        if new.keys() != self._arrays.keys():
            raise PipelineError(f"the replay holds {list(self._arrays)}, but the new transitions have {list(new)}")
        count = len(next(iter(new.values())))
        kept = min(count, self.size)
        start = (self._pushed + count - kept) % self.size
        to_end = min(kept, self.size - start)
        for name, values in new.items():
            array = self._arrays[name]
            if values.shape != (count, *array.shape[1:]):
                raise PipelineError(f"the replay expects {name} as {(count, *array.shape[1:])}, not {values.shape}")
            array[start : start + to_end] = values[count - kept : count - kept + to_end]
            if to_end < kept:
                array[: kept - to_end] = values[count - kept + to_end :]
        self._pushed += count

    def sample(self, count: int, rng: np.random.Generator) -> Tree:
        """`count` transitions as a dict of tensors, drawn uniformly with replacement."""
        if not self._pushed:
            raise PipelineError("the replay is empty, so there is nothing to sample")
        rows = rng.integers(len(self), size=count)
        return map_leaves(lambda array: torch.from_numpy(array.take(rows, axis=0)), self._tree)

    def _allocate(self, rows: Tree) -> None:
        try:
            self._tree = map_leaves(lambda values: np.empty((self.size, *values.shape[1:]), values.dtype), rows)
        except (MemoryError, ValueError) as error:
            raise ConfigError(
                f"a replay of {self.size:,} transitions is too large ({error}). Lower replay.size."
            ) from None
        self._arrays = dict(leaves(self._tree))
