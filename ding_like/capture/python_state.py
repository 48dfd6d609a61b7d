"""Detects changes in the Python state that a function may depend on, which a recording would freeze."""

import random
from collections import deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.model.kinds import HOOKS

_DEPTH = 4
_PLAIN = frozenset({type(None), bool, int, float, str})
_MATTERS = {"training", "_parameters", "_buffers", "_modules", *HOOKS}
_IGNORED = frozenset(vars(nn.Module())) - _MATTERS


def attributes(owners: Iterable[object]) -> dict[str, Any]:
    """Return the attributes of these objects and their submodules, in a form that compares equal if unchanged."""
    found: dict[str, Any] = {}
    for number, owner in enumerate(owners):
        for path, part in owner.named_modules() if isinstance(owner, nn.Module) else [("", owner)]:
            prefix = f"{number}:{path or type(owner).__name__}."
            found |= {prefix + name: _mark(value, _DEPTH) for name, value in vars(part).items() if name not in _IGNORED}
    return found


def global_generators() -> dict[str, Any]:
    return {":the state of `random`": random.getstate(), ":the state of `np.random`": _mark(np.random.get_state(), 1)}


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    changed = (name for name in before | after if name not in before or before[name] != after.get(name))
    return next((name.partition(":")[2] for name in changed), None)


def _mark(value: Any, depth: int) -> Any:
    if type(value) in _PLAIN:
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        place = value.data_ptr() if value.layout is torch.strided else None
        return _Same(value), place, list(value._backward_hooks or ())
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= 1024):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _mark(value.get_state(), 1)
    if isinstance(value, random.Random):
        return object() if isinstance(value, random.SystemRandom) else value.getstate()
    if depth and isinstance(value, dict | SimpleNamespace):
        items = value if isinstance(value, dict) else vars(value)
        return [(key, _mark(item, depth - 1)) for key, item in dict.items(items)]
    if depth and isinstance(value, list | tuple | deque):
        return [_mark(item, depth - 1) for item in value]
    return _Same(value)


class _Same:
    """Compares an object by identity. It keeps the object alive, since its id could otherwise be reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
