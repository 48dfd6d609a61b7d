"""The state of an env that has `state_dict()` and `load_state_dict(state)`, together with its wrappers'."""

import inspect
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ding_like.envs.attributes import layers, own_attribute
from ding_like.values.packing import clone

_NUMERIC = (bool, int, float, np.number, np.bool_, np.ndarray)


def offers_state(env: Any) -> bool:
    return any(map(_has_methods, layers(env)))


def dump_state(env: Any) -> list[Any]:
    """An entry for each layer, down to the first that has the methods. That one answers for those inside it."""
    states: list[Any] = []
    for layer in layers(env):
        if _has_methods(layer):
            return [*states, clone(layer.state_dict())]
        # A constructor's arguments are settings, which a resume may change.
        settings = _arguments_of(type(layer).__init__)
        kept = {name: _numbers_in(value) for name, value in vars(layer).items() if name.lstrip("_") not in settings}
        states.append({name: value for name, value in kept.items() if value is not None})
    raise AssertionError


def load_state(env: Any, states: list[Any]) -> None:
    for layer, state in zip(layers(env), clone(states), strict=False):
        if _has_methods(layer):
            layer.load_state_dict(state)
            continue
        for name, value in state.items():
            present = getattr(layer, name, None)
            setattr(layer, name, deque(value, present.maxlen) if isinstance(present, deque) else value)


@cache
def _arguments_of(constructor: Callable[..., None]) -> frozenset[str]:
    return frozenset(inspect.signature(constructor).parameters)


def _has_methods(layer: Any) -> bool:
    """Those of `torch.nn.Module` do not count, since they know only its weights."""
    methods = [own_attribute(layer, name) for name in ("state_dict", "load_state_dict")]
    return all(callable(it) and not str(getattr(it, "__module__", "")).startswith("torch.") for it in methods)


def _numbers_in(value: Any) -> Any:
    """A copy of what wrappers keep, such as a step count or a stack of frames, or None for anything else."""
    if isinstance(value, _NUMERIC) and np.asarray(value).dtype.kind in "biuf":
        return clone(value)
    if type(value) in (list, deque):
        items = [_numbers_in(item) for item in value]
        return None if any(item is None for item in items) else items
    if type(value) is dict and all(type(key) is str for key in value):
        entries = {key: _numbers_in(item) for key, item in value.items()}
        return entries if entries and all(item is not None for item in entries.values()) else None
    return None
