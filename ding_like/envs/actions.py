"""Converts a policy's actions to an env's.

A policy's actions are flat. Discrete actions count from 0, and -1 to 1 spans each bounded component of a Box.
The action of a Dict or Tuple has all its discrete components first, and then the continuous ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from numpy.typing import NDArray

from ding_like.envs.spaces import Leaf, action_leaves, choices_of, first_values, nest

_ROUNDING = 1e-5


def action_layout(space: Any) -> tuple[tuple[int, ...], type]:
    """Return the shape and dtype of one policy action."""
    columns = action_columns(space)
    shape = () if isinstance(space, Discrete) else (max(own.stop for _, own in columns),)
    return shape, np.float32 if any(isinstance(leaf.space, Box) for leaf, _ in columns) else np.int64


def action_columns(space: Any) -> list[tuple[Leaf, slice]]:
    """Each leaf of the space, with the columns that it has in a policy's action."""
    leaves, columns, start = action_leaves(space), {}, 0
    for leaf in sorted(leaves, key=lambda leaf: isinstance(leaf.space, Box)):
        columns[leaf.path] = slice(start, start := start + math.prod(leaf.space.shape))
    return [(leaf, columns[leaf.path]) for leaf in leaves]


def bounded_components(space: Box) -> NDArray[np.bool_]:
    # Some envs write "unbounded" as the largest float, and an integer Box has the largest integer there.
    is_small = (np.abs(space.low.astype(np.float64)) < 1e30) & (np.abs(space.high.astype(np.float64)) < 1e30)
    return np.ravel(is_small & space.bounded_below & space.bounded_above)


def scale_of(space: Box) -> tuple[NDArray[np.float64], ...]:
    """For each component: what the policy's 0 stands for, what its 1 adds to that, and the two bounds."""
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    if space.dtype.kind != "f":  # a huge integer may have been rounded outwards, where the dtype overflows
        low, high = (np.where(abs(bound) > 2**53, np.nextafter(bound, 0), bound) for bound in (low, high))
    bounded = bounded_components(space)
    first, last = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (first + last) / 2, (last - first) / 2, low, high


def batch_adapter(space: Any) -> Callable[[NDArray[Any]], Any]:
    """Return a function that converts policy actions to new `[N, ...]` arrays of the space's legal actions."""
    if isinstance(space, Dict | Tuple):
        parts = [(batch_adapter(leaf.space), own) for leaf, own in action_columns(space)]
        return lambda actions: nest(space, (adapt(actions[:, own]) for adapt, own in parts))
    if not isinstance(space, Box):
        start = first_values(space)
        return lambda actions: (actions + start).astype(space.dtype).reshape(-1, *space.shape)
    middle, radius, low, high = scale_of(space)
    whole = space.dtype.kind != "f"

    def adapt(actions: NDArray[Any]) -> NDArray[Any]:
        scaled: NDArray[Any] = np.minimum(np.maximum(middle + radius * actions, low), high)
        return (scaled.round() if whole else scaled).astype(space.dtype).reshape(-1, *space.shape)

    return adapt


def action_adapter(space: Any) -> Callable[[NDArray[Any]], Sequence[Any]]:
    """Like `batch_adapter`, but the function returns a list with an action for each env."""
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda actions: (actions + start if start else actions).tolist()
    if isinstance(space, Dict | Tuple):
        return _nesting_adapter(space)
    adapt = batch_adapter(space)

    def each(actions: NDArray[Any]) -> list[Any]:
        adapted = adapt(actions)
        return [adapted[row, ...] for row in range(len(adapted))]  # the ellipsis keeps a 0-d action an array

    return each


def policy_actions(space: Any, leaves: Sequence[NDArray[Any]]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Flat actions from the env's, which are a `[N, ...]` array for each leaf, and whether each is in the space."""
    columns = action_columns(space)
    flat = np.empty((len(leaves[0]), max(own.stop for _, own in columns)), np.float32)
    is_legal = np.ones(len(flat), bool)
    for (leaf, own), given in zip(columns, leaves, strict=True):
        value = given.reshape(len(flat), -1).astype(np.float64)
        if isinstance(leaf.space, Box):
            middle, radius, low, high = scale_of(leaf.space)
            slack = _ROUNDING * radius
            is_legal &= (np.isfinite(value) & (low - slack <= value) & (value <= high + slack)).all(1)
            flat[:, own] = (value.clip(low, high) - middle) / np.where(radius > 0, radius, 1)
        else:
            flat[:, own] = value = value - first_values(leaf.space)
            is_legal &= ((value >= 0) & (value < choices_of(leaf.space)) & (value == value.round())).all(1)
    return flat, is_legal


def policy_action(space: Any, action: Any) -> NDArray[np.float32]:
    """The flat action for one of the env's. It raises a ValueError if that is not in the space."""
    try:
        parts = [(reduce(getitem, leaf.path, action), leaf.space.shape) for leaf in action_leaves(space)]
        leaves = [np.asarray(part, np.float64).reshape(1, *shape) for part, shape in parts]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"does not have the form of {space}") from None
    flat, is_legal = policy_actions(space, leaves)
    if not is_legal[0]:
        raise ValueError(f"is outside {space}")
    return flat.ravel()


def _nesting_adapter(space: Any) -> Callable[[NDArray[Any]], Sequence[Any]]:
    parts = [(action_adapter(leaf.space), own, action_layout(leaf.space)) for leaf, own in action_columns(space)]

    def each(actions: NDArray[Any]) -> list[Any]:
        by_leaf = [adapt(actions[:, own].reshape(-1, *shape).astype(dtype)) for adapt, own, (shape, dtype) in parts]
        return [nest(space, iter(values)) for values in zip(*by_leaf, strict=True)]

    return each
