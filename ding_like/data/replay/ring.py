"""A replay's storage: an array for each field, in which the newest row overwrites the oldest."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.data.lazy_batch import Batch, Index, Rows, Table, take_rows
from ding_like.data.replay.frames import FramePool, Stack, is_worth_sharing, stack_axis
from ding_like.values.tree import Tree, leaves, map_leaves, with_leaves


class Ring:
    """A ring buffer of transitions. For a large observation, a row holds only the slots of its frames in a pool."""

    def __init__(self, size: int, like: Tree, first: int = 0) -> None:
        """`like` is a sample of the data, as `[T, N, ...]` arrays. Transitions are numbered from `first`."""
        self.size, self.held = size, range(first, first)
        self.arrays: list[NDArray[Any]] = []
        self.pools: list[FramePool] = []
        self.stacks: dict[int, Stack] = {}
        """How each large leaf is cut into frames, by the leaf's index."""
        numbers: dict[Any, int] = {}
        for place, (name, values) in enumerate(leaves(like)):
            shape, dtype = values.shape[2:], values.dtype
            if is_worth_sharing(name, shape, dtype):
                kind = name.partition(".")[2], shape, dtype  # so that obs and next_obs share a pool
                self.stacks[place] = stack = Stack(numbers.setdefault(kind, len(numbers)), stack_axis(shape))
                count, *frame = stack.cut(np.empty((0, *shape))).shape[1:]
                if stack.pool == len(self.pools):
                    self.pools.append(FramePool(tuple(frame), dtype, size + size // 8 + 64))
                shape, dtype = (count,), np.int32
            self.arrays.append(np.empty((size, *shape), dtype))
        self.tree = with_leaves(like, self.arrays)
        self._positions = with_leaves(like, range(len(self.arrays)))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached table, since a copy of it would not share the arrays' memory."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    @cached_property
    def table(self) -> Table:
        return Table(map_leaves(torch.from_numpy, self.tree))

    @property
    def storage(self) -> "Storage":
        return self.stored_in(self.table, [torch.from_numpy(pool.array) for pool in self.pools])

    def stored_in(self, table: Table, frames: Sequence[torch.Tensor]) -> "Storage":
        return Storage(table, frames, self.stacks, self._positions)

    @property
    def row_bytes(self) -> int:
        """The bytes that a row takes, rounded to whole frames so that the figure is stable between saves."""
        frames = sum(pool.array[0].nbytes * max(round(len(pool) / max(len(self.held), 1)), 1) for pool in self.pools)
        return int(frames + sum(array[0].nbytes for array in self.arrays))

    def append(self, columns: list[NDArray[Any]]) -> None:
        size, held, stop = self.size, self.held, self.held.stop + len(columns[0])
        if stop - held.stop > size:
            columns = [values[-size:] for values in columns]
        self.held, count = range(max(held.start, stop - size), stop), len(columns[0])
        for leaf, stack in self.stacks.items():
            frames = stack.cut(columns[leaf])
            columns[leaf] = self.pools[stack.pool].add(frames.reshape(-1, *frames.shape[2:])).reshape(count, -1)
        for leaf, stack in self.stacks.items():
            leaving = self.places(held.start, min(self.held.start, held.stop))
            self.pools[stack.pool].release(self.arrays[leaf][leaving])
        start = (stop - count) % size
        place = slice(start, start + count) if start + count <= size else self.places(stop - count, stop)
        for array, values in zip(self.arrays, columns, strict=True):
            array[place] = values

    def places(self, start: int, stop: int) -> NDArray[np.intp]:
        return np.arange(start, stop) % self.size

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return the array indices of `count` stored rows, drawn uniformly with replacement."""
        held = self.held
        places = (rng.random(count) * len(held)).astype(np.intp)  # a third of the cost of rng.integers
        return places if not held.start or len(held) == self.size else (places + held.start) % self.size

    def read_leaf(self, path: Sequence[str], numbers: NDArray[np.int64]) -> Any:
        """Return what the rows with these numbers hold at `path`, which may also lead to a dict of leaves."""
        places = numbers % self.size

        def read(position: int) -> Any:
            if position not in self.stacks:
                return self.arrays[position][places]
            return self.storage.leaf_at(position, torch.from_numpy(places)).numpy()

        return map_leaves(read, reduce(getitem, path, self._positions))

    def read(self, places: NDArray[np.intp]) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """Return a copy of these rows of each array, and for each pool the sorted slots that the rows use."""
        columns = [array[places] for array in self.arrays]
        return columns, [
            np.unique([columns[leaf] for leaf, stack in self.stacks.items() if stack.pool == number])
            for number in range(len(self.pools))
        ]

    def part(self, start: int, stop: int) -> Tree:
        """Return a copy of these transitions that holds each of their frames once. `unpacked` expands it."""
        columns, slots = self.read(self.places(start, stop))
        frames = [pool.array[used] for pool, used in zip(self.pools, slots, strict=True)]
        for leaf, stack in self.stacks.items():
            columns[leaf] = slots[stack.pool].searchsorted(columns[leaf]).astype(np.int32)
        stacks = [[leaf, *stack] for leaf, stack in self.stacks.items()]
        return {"rows": with_leaves(self.tree, columns), "frames": frames, "stacks": stacks}


class Storage(NamedTuple):
    """A ring's tensors, on the host or as a copy on a device."""

    table: Table
    frames: Sequence[torch.Tensor]
    stacks: Mapping[int, Stack]
    positions: Tree
    """The index of each leaf among the table's columns."""

    def batch(self, places: Index) -> Batch:
        if self.stacks:
            return _with_frames(self.table.take(places), self.stacks, self.frames)
        return Rows(self.table, places)

    def take(self, path: Sequence[str], places: torch.Tensor) -> Any:
        return map_leaves(lambda position: self.leaf_at(position, places), reduce(getitem, path, self.positions))

    def leaf_at(self, position: int, places: torch.Tensor) -> torch.Tensor:
        taken: torch.Tensor = take_rows(self.table.columns[position], places.flatten())
        if stack := self.stacks.get(position):
            taken = stack.join(self.frames[stack.pool], taken)
        return taken.view(*places.shape, *taken.shape[1:])


def unpacked(part: Tree) -> Tree:
    """Expand the result of `Ring.part` into whole transitions, as arrays. A part in format 1 has only "rows"."""
    stacks = {leaf: Stack(pool, axis) for leaf, pool, axis in part.get("stacks", ())}
    frames = list(map(torch.from_numpy, part.get("frames", ())))
    return map_leaves(torch.Tensor.numpy, _with_frames(map_leaves(torch.from_numpy, part["rows"]), stacks, frames))


def _with_frames(tree: Tree, stacks: Mapping[int, Stack], frames: Sequence[torch.Tensor]) -> Tree:
    columns = [leaf for _, leaf in leaves(tree)]
    for leaf, stack in stacks.items():
        columns[leaf] = stack.join(frames[stack.pool], columns[leaf])
    return with_leaves(tree, columns)
