"""Minibatches held as row numbers, so that a captured step can gather the rows straight into its own inputs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from ding_like.values.tensors import as_array
from ding_like.values.tree import Tree, leaves, map_leaves

Index = NDArray[Any] | Tensor
"""Row numbers: an array for a table on the CPU, and else a tensor on the table's device."""


_Nest = TypeVar("_Nest")
_SAME_BITS = {
    torch.bfloat16: torch.int16,
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}


def movable(tensor: Tensor) -> Tensor:
    """View the tensor as a dtype that torch and numpy can index: torch lacks the wide unsigned ones, numpy bfloat16."""
    return tensor.view(_SAME_BITS[tensor.dtype]) if tensor.dtype in _SAME_BITS else tensor


def take_rows(batch: _Nest, rows: Tensor) -> _Nest:
    def take(leaf: Tensor) -> Tensor:
        taken = movable(leaf).index_select(0, rows)
        return taken if taken.dtype is leaf.dtype else taken.view(leaf.dtype)

    return map_leaves(take, batch)


class Table:
    """A tree of `[rows, ...]` tensors."""

    def __init__(self, tree: Tree) -> None:
        named = list(leaves(tree))
        self.tree, self.columns = tree, [leaf for _, leaf in named]
        self.layout = tuple([(name, leaf.shape[1:], leaf.dtype) for name, leaf in named])
        self.counts = tuple([leaf.shape[:1] for leaf in self.columns])

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        return [as_array(movable(column)) for column in self.columns]

    def take(self, index: Index) -> Tree:
        return take_rows(self.tree, torch.as_tensor(index))

    def copy_into(self, other: "Table", places: Sequence[int], index: Index | None) -> None:
        """Copy the rows at `index`, or all rows, into `other`. Only the columns at `places` are copied."""
        if index is None:
            for place in places:
                other.columns[place].copy_(self.columns[place].detach())
        elif isinstance(index, Tensor):
            for place in places:
                torch.index_select(movable(self.columns[place].detach()), 0, index, out=movable(other.columns[place]))
        else:
            sources, targets = self._arrays, other._arrays
            for place in places:  # "clip", because numpy's default mode would copy through a buffer
                sources[place].take(index, 0, targets[place], "clip")


class Rows(NamedTuple):
    table: Table
    picked: Index


Batch = Tree | Rows


def as_tree(batch: Batch) -> Tree:
    return batch.table.take(batch.picked) if isinstance(batch, Rows) else batch
