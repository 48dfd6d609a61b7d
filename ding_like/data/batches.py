"""Moves trees of tensors to the learner's device, and cuts them into minibatches."""

import itertools
from collections.abc import Iterator
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch

from ding_like.tree import Tree, leaves, map_leaves

_ALIGNMENT = 64


def to_device(batch: Tree, device: torch.device) -> Tree:
    """However many leaves the tree has, they cross in one transfer."""
    if device.type == "cpu" or not any(leaf.is_cpu for _, leaf in leaves(batch)):
        return batch
    return through_one_buffer(batch, device)


def through_one_buffer(batch: Tree, device: torch.device) -> Tree:
    """The CPU leaves of `batch`, as views of one buffer on `device`."""
    starts, size = {}, 0
    for _, leaf in leaves(batch):
        if leaf.is_cpu and id(leaf) not in starts:
            starts[id(leaf)] = size
            size += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT

    def place(buffer: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        start = starts[id(leaf)]
        return buffer[start : start + leaf.nbytes].view(leaf.dtype).view(leaf.shape)

    # torch keeps a pinned block from reuse until the copy that reads it is done.
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for _, leaf in leaves(batch):
        if id(leaf) in starts:
            place(staged, leaf).copy_(leaf)
    moved = staged.to(device, non_blocking=True)
    return map_leaves(lambda leaf: place(moved, leaf) if id(leaf) in starts else leaf, batch)


def flatten_steps(batch: Tree) -> Tree:
    """`[T, N, ...]` to `[T * N, ...]`."""
    return map_leaves(lambda leaf: leaf.flatten(0, 1), batch)


def count_rows(batch: Tree) -> int:
    return int(next(leaves(batch))[1].shape[0])


def take_rows(batch: Any, rows: torch.Tensor) -> Any:
    return map_leaves(methodcaller("index_select", 0, rows), batch)


def slices(batch: Tree, size: int) -> Iterator[Tree]:
    """Consecutive minibatches, as views. A last single row joins the one before: batch norm cannot train on it."""
    rows = count_rows(batch)
    starts = range(0, max(rows - (size > 1), 1), size)
    if len(starts) == 1:
        yield batch
        return
    for start, stop in itertools.pairwise([*starts, rows]):
        yield map_leaves(itemgetter(slice(start, stop)), batch)


def epochs(batch: Tree, size: int, count: int, rng: np.random.Generator, device: torch.device) -> Iterator[Tree]:
    """Minibatches for `count` passes over `batch`: one shuffle a pass, then slices."""
    rows = count_rows(batch)
    if rows <= size:
        yield from [batch] * count
        return
    # Drawn on the host, so that every device sees the same minibatches, and sent before the first update.
    orders = torch.from_numpy(np.stack([rng.permutation(rows) for _ in range(count)]))
    for order in to_device({"orders": orders}, device)["orders"]:
        yield from slices(take_rows(batch, order), size)


def sequences(
    batch: Tree, size: int, length: int, count: int, rng: np.random.Generator, device: torch.device
) -> Iterator[Tree]:
    """The same for a recurrent model. A minibatch is `B` runs of `L` consecutive steps, each from one `env`.

    Its leaves are `[L * B, ...]`, but `first` is `[L, B]` and `state` is each run's first.
    """
    steps = dict(batch)
    envs = steps.pop("env").numpy(force=True)
    steps = to_device(steps, device)
    state = steps.pop("state")
    by_env = [np.flatnonzero(envs == env) for env in np.unique(envs)]
    length = min(length, size, *map(len, by_env))
    # An env's last run overlaps the one before if the length does not divide its steps, so none needs padding.
    runs = np.array([own[min(at, len(own) - length) :][:length] for own in by_env for at in range(0, len(own), length)])
    orders = torch.from_numpy(np.stack([rng.permutation(runs).T for _ in range(count)]))
    for order in to_device({"orders": orders}, device)["orders"]:
        for rows in order.split(size // length, dim=1):
            minibatch = take_rows(steps, rows.flatten())
            yield {**minibatch, "first": minibatch["first"].view(rows.shape), "state": take_rows(state, rows[0])}
