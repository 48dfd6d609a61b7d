"""Saves and restores the random generators that an env draws from, as values that a checkpoint can hold."""

import gc
import random
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.random import mtrand

from ding_like.envs.attributes import layers

_DEPTH, _LONGEST, _MOST_ATTRIBUTES, _MOST_OBJECTS = 4, 64, 400, 1000
"""How far the search for generators goes: in attributes of attributes, in one container or object, and in all."""
_LEAVES = (int, float, str, bytes, type(None), np.ndarray, np.generic, type, ModuleType, FunctionType, EnvSpec)
_HOLDER = "holder"
_BY_NAME = {("torch._C", "Generator"): "torch", ("ale_py._ale_py", "ALEInterface"): "ale"}
"""Recognised by name, since an env worker may never import them. An Atari emulator holds a generator of its own."""


def dump_own(env: Any) -> list[Any]:
    return [[kind, _dump(kind, generator)] for kind, generator in _find(env)]


def load_own(env: Any, states: list[Any]) -> None:
    """Nothing is loaded if the env has other generators now. Its observations then show whether that matters."""
    found = _find(env)
    if [kind for kind, _ in found] == [kind for kind, _ in states]:
        for (kind, generator), (_, state) in zip(found, states, strict=True):
            _load(kind, generator, state)


def dump_globals(with_torch: bool = True) -> dict[str, Any]:
    return {kind: _dump(kind, generator) for kind, generator in _globals().items() if with_torch or kind != "torch"}


def load_globals(states: dict[str, Any]) -> None:
    for kind, generator in _globals().items():
        if kind in states:
            _load(kind, generator, states[kind])


def _globals() -> dict[str, Any]:
    torch = {"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else {}
    return {"python": vars(random)["_inst"], "legacy numpy": mtrand._rand, **torch}


def _find(env: Any) -> list[tuple[str, Any]]:
    """Nearest first, so that a large table cannot use up the search before the env's own attributes are seen."""
    found, level = [], list(layers(env))
    seen = {id(it) for it in (*level, *_globals().values())}
    for _ in range(_DEPTH):
        owners, level = level, []
        for it in (it for owner in owners for it in _held_by(owner)):
            its_class: Any = type(it)
            if (kind := _kind_of(its_class)) and id(it) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(it))
                level.append(it) if kind is _HOLDER else found.append((kind, it))
    return found


def _held_by(owner: Any) -> Iterator[Any]:
    """Not through `__dict__`, since reading that slows every later use of the object's attributes."""
    if type(owner) in (list, tuple, dict):
        yield from gc.get_referents(owner) if len(owner) <= _LONGEST else ()
        return
    for it in gc.get_referents(owner):
        yield from it.values() if type(it) is dict and len(it) <= _MOST_ATTRIBUTES else [it]


@lru_cache(1024)
def _kind_of(kind: Any) -> str | None:
    """The kind of generator, or `_HOLDER` if the object may hold one."""
    if issubclass(kind, _LEAVES):
        return None
    if issubclass(kind, np.random.Generator):
        return "numpy"
    if issubclass(kind, np.random.RandomState):
        return "legacy numpy"
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return "python"
    return _BY_NAME.get((getattr(kind, "__module__", ""), kind.__name__), _HOLDER)


def _dump(kind: str, generator: Any) -> Any:
    match kind:
        case "numpy":
            return generator.bit_generator.state
        case "legacy numpy":
            return generator.get_state(legacy=False)
        case "python":
            version, words, spare = generator.getstate()
            return version, np.array(words, np.uint32), spare
        case "torch":
            return generator.get_state().numpy()
    return generator.cloneState(include_rng=True).__getstate__()


def _load(kind: str, generator: Any, state: Any) -> None:
    match kind:
        case "numpy":
            generator.bit_generator.state = state
        case "legacy numpy":
            generator.set_state(state)
        case "python":
            generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
        case "torch":
            generator.set_state(sys.modules["torch"].from_numpy(state.copy()))
        case _:
            kind_of_state: Any = type(generator.cloneState())
            (emulator := kind_of_state.__new__(kind_of_state)).__setstate__(state)
            generator.restoreState(emulator)
