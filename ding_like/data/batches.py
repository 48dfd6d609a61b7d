"""Moves trees of tensors to the learner's device, and cuts them into minibatches."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.data.lazy_batch import Batch, Rows, Table, take_rows
from ding_like.values.packing import aligned
from ding_like.values.tensors import as_array
from ding_like.values.tree import Tree, leaves, map_leaves

_NEARLY_ALL = 0.9
_FEW = 10
"""One column in so many may be too short for the usual length of sequences."""


def as_float32_tensor(leaf: Any) -> torch.Tensor:
    """Convert a leaf to a tensor, with float64 as float32, since a user's code may give numpy arrays. Integers stay."""
    if type(leaf) is torch.Tensor and leaf.dtype is not torch.float64:
        return leaf
    tensor = torch.as_tensor(leaf)
    return tensor.float() if tensor.is_floating_point() else tensor


def as_numpy(leaf: Any) -> NDArray[Any]:
    return as_array(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)


def to_device(batch: Tree, device: torch.device) -> Tree:
    """Move all the leaves of `batch` to `device` in one transfer."""
    if device.type == "cpu" or not any(leaf.is_cpu for _, leaf in leaves(batch)):
        return batch
    return through_one_buffer(batch, device)


def through_one_buffer(batch: Tree, device: torch.device) -> Tree:
    """Return `batch` with its CPU leaves replaced by views of one buffer on `device`."""
    starts, size = {}, 0
    for _, leaf in leaves(batch):
        if leaf.is_cpu and id(leaf) not in starts:
            starts[id(leaf)] = size
            size += aligned(leaf.nbytes)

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
    """Reshape each leaf from `[T, N, ...]` to `[T * N, ...]`."""
    return map_leaves(lambda leaf: leaf.flatten(0, 1), batch)


def valid_rows(batch: Tree) -> Tree:
    """The rows of a flat batch in which a step took place, without the leaf `valid`."""
    rows = dict(batch)
    return rows if (valid := rows.pop("valid", None)) is None else take_rows(rows, valid.nonzero().squeeze(1))


def count_rows(batch: Tree) -> int:
    """The length of the batch's leaves."""
    return int(next(leaves(batch))[1].shape[0])


def joined(parts: list[Tree]) -> Tree:
    """Concatenate flat dicts of tensors."""
    return parts[0] if len(parts) == 1 else {name: torch.cat([it[name] for it in parts]) for name in parts[0]}


def slices(batch: Tree, size: int) -> Iterator[Tree]:
    """Consecutive minibatches, as views."""
    return (map_leaves(itemgetter(part), batch) for part in _parts(count_rows(batch), size))


def _parts(rows: int, size: int) -> list[slice]:
    """Split `rows` into slices of `size`. A single last row joins the previous slice: batch norm cannot train on it."""
    return [slice(*ends) for ends in itertools.pairwise([*range(0, max(rows - (size > 1), 1), size), rows])]


def epochs(
    batch: Tree, size: int, count: int, rng: np.random.Generator, device: torch.device, usual: int | None = 0
) -> Iterator[Batch]:
    """Return minibatches for `count` epochs over `batch`, which is shuffled once for each epoch.

    If the batch has slightly fewer than the `usual` rows, each epoch repeats some rows to fill its last minibatch. The
    shapes then stay those that the captured step has recorded. With None it always does so, unless there is only one.
    """
    rows, table = count_rows(batch), Table(map_leaves(torch.Tensor.contiguous, batch))
    filled = -(-rows // size) * size
    if usual is None:
        total = filled if rows > size else rows
    else:
        total = min(filled, usual) if _NEARLY_ALL * usual <= rows < usual else rows
    is_shuffled, parts = rows > size or total > rows, _parts(total, size)

    def draw() -> NDArray[Any]:
        return np.resize(rng.permutation(rows), total) if is_shuffled else np.arange(rows)

    batches = (Rows(table, order[part]) for order in _orders(draw, total, count, device) for part in parts)
    return iter(list(batches)) if len(in_rounds(count, total)) == 1 else batches  # a list needs fewer checks


def _orders(draw: Callable[[], NDArray[Any]], size: int, count: int, device: torch.device) -> Iterator[Any]:
    """Yield `count` row orders, drawn on the host so that all devices agree. Many go to a GPU in one transfer."""
    for some in in_rounds(count, size):
        orders = np.stack([draw() for _ in range(some)])
        yield from orders if device.type == "cpu" else to_device({"orders": torch.from_numpy(orders)}, device)["orders"]


def in_rounds(count: int, size: int, most: int = 2**18) -> list[int]:
    """Split `count` items of `size` rows into rounds of about `most` rows, so memory does not grow with `count`."""
    at_once = max(most // size, 1)
    return [count] if count <= at_once else [min(at_once, count - done) for done in range(0, count, at_once)]


def sequences(
    batch: Tree, size: int, length: int, count: int, rng: np.random.Generator, device: torch.device
) -> Iterator[Tree]:
    """Like `epochs`, for a recurrent model. A minibatch is `B` sequences of `L` consecutive steps, each from one `env`.

    Its leaves are `[L * B, ...]`, except that `first` is `[L, B]` and `state` holds each sequence's initial state.
    """
    steps = dict(batch)
    envs = steps.pop("env").numpy(force=True)
    steps = to_device(steps, device)
    state = steps.pop("state")
    by_env = [np.flatnonzero(envs == env) for env in np.unique(envs)]
    groups = _by_length(by_env, min(length, size, sorted(map(len, by_env))[len(by_env) // _FEW]))
    each = [_orders(partial(_shuffled, rng, runs), runs.size, count, device) for runs in groups]
    for order in itertools.chain.from_iterable(zip(*each, strict=True)):
        for rows in torch.as_tensor(order).split(size // len(order), dim=1):
            minibatch = take_rows(steps, rows.flatten())
            yield {**minibatch, "first": minibatch["first"].view(rows.shape), "state": take_rows(state, rows[0])}


def _by_length(by_env: list[NDArray[Any]], longest: int) -> list[NDArray[Any]]:
    """Sequences `[count, length]` for each length. The few columns with under `longest` steps take a power of two."""
    groups: dict[int, list[NDArray[Any]]] = defaultdict(list)
    for own in by_env:
        length = longest if len(own) >= longest else 1 << (len(own).bit_length() - 1)
        # If the length does not divide the steps, the last sequence overlaps the previous one, so none needs padding.
        groups[length] += [own[min(at, len(own) - length) :][:length] for at in range(0, len(own), length)]
    return [np.array(groups[length]) for length in sorted(groups)]


def _shuffled(rng: np.random.Generator, runs: NDArray[Any]) -> NDArray[Any]:
    return rng.permutation(runs).T
