"""Lazy access to torch and treetensor, for code that must load without them.

A value can only be a tensor if torch is loaded already, and the libraries are imported only to rebuild such a value.
"""

import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from ding_like.errors import PipelineError
from ding_like.values.tree import Tree, leaves, map_leaves

__all__: list[str] = []


@cache
def torch_module() -> Any:
    return import_module("torch")


@cache
def treetensor_module() -> Any:
    with warnings.catch_warnings():
        # treevalue registers itself with torch through a deprecated call.
        warnings.simplefilter("ignore", FutureWarning)
        return import_module("treetensor.torch")


@cache
def _create_storage() -> Any:
    return import_module("treevalue.tree.common").create_storage


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, torch_module().Tensor)


def has_array_form(value: Any) -> bool:
    """True if `value` is a torch.Tensor, not a subclass, whose values a numpy array can hold."""
    if "torch" not in sys.modules or type(value) is not (torch := torch_module()).Tensor:
        return False
    return value.dtype in _array_dtypes() and value.layout is torch.strided and not value.is_meta


def as_array(tensor: Any) -> Any:
    """Return a numpy array that may share the tensor's memory. Always using `force=True` would cost four operations."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # the tensor requires a gradient, or is not on the CPU
        return tensor.numpy(force=True)


def is_plain_tensor(value: Any) -> bool:
    """True if `value` is a tensor that a round trip through numpy would leave unchanged."""
    return has_array_form(value) and value.is_cpu and not value.requires_grad and value.is_contiguous()


@cache
def _array_dtypes() -> frozenset[Any]:
    names = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
    return frozenset(getattr(torch_module(), name) for name in names)


def shapes_of(values: Sequence[Any]) -> str:
    """Describe the values' shapes for an error message."""
    shown = [str(list(value.shape)) if is_tensor(value) else f"a {type(value).__name__}" for value in values]
    return ", ".join(shown) or "nothing"


def is_tensor_tree(value: object) -> bool:
    return "treetensor.torch" in sys.modules and isinstance(value, treetensor_module().Tensor)


def to_tree(tensors: Tree) -> Any:
    """A treetensor tree over the same tensors."""
    # Given a dict, the constructor calls repr() on every leaf, which takes milliseconds.
    return treetensor_module().Tensor(_create_storage()(tensors))


def to_dict(tree: Any) -> Tree:
    """Return the same tensors in plain dicts, with sorted keys: a tree op's order differs between processes."""
    # Not tree.items(): a key named `items` would hide that method.
    return _sorted(tree._detach().dump() if type(tree) is not dict and is_tensor_tree(tree) else tree)


def _sorted(tree: Mapping[str, Any]) -> Tree:
    return {key: _sorted(value) if isinstance(value := tree[key], dict) else value for key in sorted(tree)}


def collate(parts: Sequence[Any]) -> Any:
    """Join the collectors' `[T, N, ...]` trees along `N`."""
    trees = [part if is_tensor_tree(part) else _as_tree(part) for part in parts]
    return trees[0] if len(trees) == 1 else treetensor_module().cat(trees, dim=1)


def _as_tree(part: Any) -> Any:
    if not isinstance(part, Mapping) or not all(getattr(leaf, "ndim", 0) >= 2 for _, leaf in leaves(to_dict(part))):
        raise PipelineError(
            "ctx.trajectories must be a tree or a dict of [T, N, ...] arrays. "
            "To join another kind of value, declare its rule: task.field('trajectories', merge=...)."
        )
    return to_tree(map_leaves(torch_module().as_tensor, to_dict(part)))
