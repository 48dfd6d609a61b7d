"""The small functions that scripts and envs call. They load torch only if they need it."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ding_like.errors import UsageError
from ding_like.values import tensors
from ding_like.values.tree import map_leaves


def set_pkg_seed(seed: int, use_cuda: bool = True) -> None:
    """Seed the global generators of `random`, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    tensors.torch_module().manual_seed(seed)


def affine_transform(
    data: Any,
    action_clip: bool = True,
    alpha: Any = None,
    beta: Any = None,
    min_val: Any = None,
    max_val: Any = None,
) -> Any:
    """`alpha * data + beta`, or -1 to 1 stretched over `min_val` to `max_val`."""
    if min_val is not None and max_val is not None:
        alpha, beta = (max_val - min_val) / 2, (max_val + min_val) / 2
    if alpha is None:
        raise UsageError("affine_transform needs alpha, or both min_val and max_val")
    return alpha * (np.clip(data, -1, 1) if action_clip else data) + (0.0 if beta is None else beta)


def to_ndarray(item: Any, dtype: Any = None) -> Any:
    """Numbers, lists of numbers and tensors as arrays, through any dicts and lists around them."""
    is_list = isinstance(item, list | tuple)
    if item is None or isinstance(item, bool | str) or (is_list and not item):
        return None if is_list else item
    if isinstance(item, Mapping) or (is_list and not isinstance(item[0], int | float | np.number)):
        return _each(lambda part: to_ndarray(part, dtype), item)
    return np.asarray(tensors.as_array(item) if tensors.is_tensor(item) else item, dtype)


def to_list(item: Any) -> Any:
    """Arrays and tensors as lists, through any dicts and lists around them."""
    if isinstance(item, Mapping | list | tuple):
        return _each(to_list, item)
    return item.tolist() if hasattr(item, "tolist") else item


def ttorch_collate(x: Any, json: bool = False, cat_1dim: bool = True) -> Any:
    """One tree of `[B, ...]` tensors: from a list of trees, or from `ctx.trajectories`, env after env and with `done`.

    `cat_1dim` turns `[B, 1]` into `[B]`, and `json` gives plain dicts.
    """
    torch = tensors.torch_module()
    if isinstance(x, list | tuple):
        trees = [tensors.to_tree(map_leaves(torch.as_tensor, tensors.to_dict(item))) for item in x]
        rows = tensors.to_dict(tensors.treetensor_module().stack(trees))
    else:
        steps = tensors.to_dict(x)
        steps["done"], kept = steps["terminated"] | steps["truncated"], steps["valid"].T
        rows = map_leaves(lambda leaf: leaf.transpose(0, 1)[kept], steps)
    rows = map_leaves(lambda leaf: leaf.squeeze(1) if cat_1dim and leaf.dim() == 2 else leaf, rows)
    return rows if json else tensors.to_tree(rows)


def _each(fn: Callable[[Any], Any], parts: Any) -> Any:
    if isinstance(parts, Mapping):
        return {key: fn(parts[key]) for key in parts}
    return parts._make(map(fn, parts)) if hasattr(parts, "_make") else list(map(fn, parts))
