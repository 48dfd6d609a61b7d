"""Splits a value into a JSON skeleton and a list of arrays, and joins them again, without pickle.

Messages, checkpoints and the copy that replaces a message in one process all use this, so they accept the same values.
In a skeleton a plain scalar stands for itself, and anything else is a list that starts with its kind.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.errors import PayloadError
from ding_like.values import tensors

__all__: list[str] = []

MAX_DEPTH = 64
_SCALARS = frozenset({type(None), bool, int, float, str})
Arrays = list[NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A value that never changes once made, so a node that has it need not get it again."""

    version: int
    data: Any


class Journal(list[Snapshot]):
    """A list that only grows, so a node that has its beginning need only get the rest. It arrives as a plain list."""


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def pack(value: Any) -> tuple[Any, Arrays]:
    """The skeleton and arrays of `value`. The arrays may share its memory."""
    arrays: Arrays = []
    try:
        return _pack(value, arrays, 0), arrays
    except _Refused as refused:
        path = ".".join(map(str, refused.path[::-1][:12])) or "the value"
        raise PayloadError(
            f"{path} {refused.reason}. Use numeric arrays, tensors, numbers, strings, None, "
            "and lists, tuples and dicts of them."
        ) from None


def unpack(skeleton: Any, arrays: Arrays) -> Any:
    try:
        return _unpack(skeleton, arrays, 0)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise PayloadError(f"a value's structure is malformed: {error!r}") from None


def _unpack(skeleton: Any, arrays: Arrays, depth: int) -> Any:
    if type(skeleton) in _SCALARS:
        return skeleton
    if depth > 2 * MAX_DEPTH:  # a tree takes two levels here and one in `_pack`
        raise ValueError("it is nested too deeply")
    kind, body = skeleton[0], skeleton[-1]
    match kind:
        case "dict":
            return {key: _unpack(item, arrays, depth + 1) for key, item in zip(skeleton[1], body, strict=True)}
        case "tensor":
            return tensors.torch_module().from_numpy(arrays[body])
        case "array":
            return arrays[body]
        case "list":
            return [_unpack(item, arrays, depth + 1) for item in body]
        case "tuple":
            return tuple(_unpack(item, arrays, depth + 1) for item in body)
        case "tree":
            return tensors.to_tree(_unpack(body, arrays, depth + 1))
        case "snapshot":
            return Snapshot(skeleton[1], _unpack(body, arrays, depth + 1))
        case "scalar":
            return arrays[body][()]
        case "bytes":
            return arrays[body].tobytes()
        case "bfloat16":
            return tensors.torch_module().from_numpy(arrays[body]).view(tensors.torch_module().bfloat16)
    raise ValueError(f"unknown kind of value {kind!r}")


def clone(value: Any) -> Any:
    """Return a copy of `value` that equals what another node would receive."""
    try:
        return _copy(value, MAX_DEPTH)
    except _Unusual:
        skeleton, arrays = pack(value)
        return unpack(skeleton, [array.copy() for array in arrays])


class _Unusual(Exception):
    pass


def _copy(value: Any, depth: int) -> Any:
    """Copy a value that packing would leave unchanged. This is a fast path: one process clones twice an iteration."""
    kind = type(value)
    if kind is Snapshot or kind in _SCALARS:
        return value
    if depth and kind is dict and _SCALARS.issuperset(map(type, value)):
        return {key: item if type(item) in _SCALARS else _copy(item, depth - 1) for key, item in value.items()}
    if depth and kind is list:
        return [_copy(item, depth - 1) for item in value]
    if depth and tensors.is_plain_tensor(value):
        return value.clone()
    if tensors.is_tensor_tree(value):
        return tensors.to_tree(_copy(tensors.to_dict(value), depth))
    raise _Unusual


def _pack(value: Any, arrays: Arrays, depth: int) -> Any:
    if type(value) in _SCALARS:
        return value
    if depth >= MAX_DEPTH:
        raise _Refused(f"is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        if not _SCALARS.issuperset(map(type, keys)):
            raise _Refused("has a key that is neither a string nor a number")
        return ["dict", keys, _pack_items(dict.items(value), arrays, depth)]
    if type(value) is np.ndarray:
        return ["array", _add(value, arrays)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", _pack_items(enumerate(value), arrays, depth)]
    if tensors.is_tensor(value):
        return _pack_tensor(value, arrays)
    if isinstance(value, Snapshot):
        return ["snapshot", value.version, _pack(value.data, arrays, depth + 1)]
    if tensors.is_tensor_tree(value):
        return ["tree", _pack(tensors.to_dict(value), arrays, depth)]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return ["bytes", _add(np.frombuffer(value, np.uint8), arrays)]
    if isinstance(value, np.generic):
        return ["scalar", _add(np.asarray(value), arrays)]
    raise _Refused(f"is a {type(value).__name__}")


def _pack_items(items: Any, arrays: Arrays, depth: int) -> list[Any]:
    packed = []
    for key, item in items:
        try:
            packed.append(item if type(item) in _SCALARS else _pack(item, arrays, depth + 1))
        except _Refused as refused:
            refused.path.append(key)
            raise
    return packed


def _pack_tensor(tensor: Any, arrays: Arrays) -> list[Any]:
    torch = tensors.torch_module()
    try:
        if tensor.dtype is torch.bfloat16:  # numpy has no such type
            return ["bfloat16", _add(tensor.view(torch.int16).numpy(force=True), arrays)]
        return ["tensor", _add(tensor.numpy(force=True), arrays)]
    except (TypeError, RuntimeError) as error:
        raise _Refused(f"is a tensor with no array form ({error})") from None


def _add(array: NDArray[Any], arrays: Arrays) -> int:
    if array.dtype.kind not in "biufc":
        raise _Refused(f"is an array of dtype {array.dtype}")
    arrays.append(array)
    return len(arrays) - 1


def aligned(size: int) -> int:
    """Round `size` up to whole cache lines, for arrays that are stored one after another."""
    return -(-size // 64) * 64
