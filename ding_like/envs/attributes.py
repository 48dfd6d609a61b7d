"""Reads, sets and calls an env's attributes through its wrappers."""

import copy
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ding_like.errors import UsageError, suggest


def layers(env: Any) -> Iterator[Any]:
    """`env`, and whatever it wraps."""
    yield env
    # PettingZoo's parallel form of a turn-based env holds that as `aec_env`.
    while hasattr(inner := own_attribute(env, "env", own_attribute(env, "aec_env")), "step"):
        yield (env := inner)


def own_attribute(layer: Any, name: str, default: Any = None) -> Any:
    """Return the layer's own attribute, never a forwarded one. Reading `__dict__` would slow every later env step."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def has_attribute(env: Any, name: str) -> bool:
    return any(hasattr(layer, name) for layer in layers(env))


def get_attribute(env: Any, name: str) -> Any:
    for layer in layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    known = [key for layer in layers(env) for key in dir(layer)]
    raise UsageError(f"the env has no attribute {name!r}.{suggest(name, known)}")


def set_attribute(env: Any, name: str, value: Any) -> bool:
    """Set the attribute on the layer that has it, or else the innermost, and return whether it existed.

    Some wrappers only forward reads, so `hasattr` would mislead.
    """
    every = list(layers(env))
    owner = next((layer for layer in every if name in dir(layer)), None)
    setattr(every[-1] if owner is None else owner, name, copy.deepcopy(value))
    return owner is not None


def names_in(function: Any) -> Iterator[str]:
    """The globals and attributes that a function, a property or a piece of code mentions."""
    code = getattr(getattr(function, "fget", function), "__code__", function)
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_in(constant)


def call_attribute(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a method's result, or an attribute's value. Arguments and results are copied, as for a worker's env."""
    found = get_attribute(env, name)
    args, kwargs = copy.deepcopy((args, kwargs))
    return copy.deepcopy(found(*args, **kwargs) if callable(found) else found)
