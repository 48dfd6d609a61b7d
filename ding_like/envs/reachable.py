"""Tells from an env's objects and bytecode whether it can reach a global generator. In doubt, the answer is yes.

Swapping the generators costs a tenth of a step of the cheapest envs, and such envs are simple enough to read.
"""

import dis
import gc
import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from numpy.random import mtrand

_NEVER_DRAW = {
    *("_abc", "_collections", "_functools", "_operator", "_random", "_thread", "abc", "bisect", "builtins"),
    *("collections", "copy", "dataclasses", "enum", "functools", "gymnasium", "heapq", "itertools", "math"),
    *("numpy", "operator", "time", "types", "typing"),
}
_MAKE_OWN_GENERATORS = (random.Random, np.random.RandomState, np.random.default_rng, np.random.Generator)
_HIDE_WHAT_THEY_REACH = {"__import__", "eval", "exec", "globals"}
_MOST_OBJECTS = 20_000
_UNKNOWN = ModuleType("unknown")


def can_reach_global_generators(root: Any) -> bool:
    seen, waiting = dict[int, Any](), [root]
    while waiting:
        if type(it := waiting.pop()) in (int, float, str, bool, bytes) or id(it) in seen:
            continue
        seen[id(it)] = it
        if len(seen) > _MOST_OBJECTS or isinstance(it, ModuleType) or it is mtrand._rand or it is vars(random)["_inst"]:
            return True
        waiting += _reached_from(it)
    return False


def _reached_from(it: Any) -> list[Any]:
    if isinstance(it, np.ndarray):
        return [_UNKNOWN] * it.dtype.hasobject
    if isinstance(it, type):
        if _is_harmless(it):
            return []
        return [*it.__bases__, *(member for name, member in vars(it).items() if not name.startswith("_abc"))]
    if isinstance(it, FunctionType):
        held = [it.__closure__, it.__defaults__, it.__kwdefaults__]
        # Not `__module__`, which `functools.wraps` copies.
        is_known = str(it.__globals__.get("__name__")).partition(".")[0] in _NEVER_DRAW
        return held if is_known else [*held, *_globals_used(it.__code__, it.__globals__)]
    if callable(it) and not hasattr(type(it).__call__, "__code__") and hasattr(it, "__name__"):  # compiled code
        owner = getattr(it, "__self__", None)
        inner = [getattr(it, name, None) for name in ("__func__", "__wrapped__")]
        inner = [function for function in inner if isinstance(function, FunctionType)]
        if owner is not None and not isinstance(owner, ModuleType):
            return [owner, *inner]
        return inner or [_UNKNOWN] * (not _is_harmless(getattr(it, "__objclass__", it)))
    return [type(it), *(it.values() if isinstance(it, MappingProxyType) else gc.get_referents(it))]


def _is_harmless(it: Any) -> bool:
    """Whether a class or a compiled function is known not to use a global generator."""
    if any(it is maker for maker in _MAKE_OWN_GENERATORS):
        return True
    module = str(getattr(it, "__module__", None) or type(it).__module__)
    return module.partition(".")[0] in _NEVER_DRAW and module not in ("numpy.random", mtrand.__name__, "numpy.matlib")


def _globals_used(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """`np.random.rand` counts as that function. A module that is used in any other way counts as a whole."""
    found: Any = None
    for step, following in pairwise(it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found = _UNKNOWN if step.argval in _HIDE_WHAT_THEY_REACH else names.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            yield _UNKNOWN
        if isinstance(found, ModuleType) and following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            with suppress(AttributeError):
                found = getattr(found, following.argval)
                continue
        yield found
        found = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, names)
