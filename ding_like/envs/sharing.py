"""Keeps the copies of an env apart, and finds what they still have in common."""

import copy
import itertools
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ding_like.envs.attributes import layers, names_in, own_attribute
from ding_like.errors import ConfigError

_LIBRARIES = ("abc", "builtins", "ding_like", "gym", "gymnasium", "typing")
_SPACES = ("observation_space", "action_space")
_in_use: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_owned_spaces: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_seeded_by_run: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def give_own_spaces(env: Any) -> None:
    """Copy the spaces that the env shares with other envs, since each space has a random generator."""
    core = env.unwrapped
    for name in _SPACES:
        space = own_attribute(core, name)
        if isinstance(space, gym.Space) and not isinstance(getattr(type(core), name, None), property):
            # Copy only a shared space, since a copy is slower to use.
            if space is getattr(type(core), name, None) or _owned_spaces.get(id(space)) is space:
                setattr(core, name, copy.deepcopy(space))
            _owned_spaces[id(space)] = space


def seed_own_generators(env: Any, seed: int) -> None:
    """Seed the env's `np_random`, which many envs forget in `reset`, and its spaces, which nearly all forget.

    An env that seeded `np_random` in its constructor keeps that generator, since its seed may choose the task.
    """
    core = env.unwrapped
    generator = own_attribute(core, "_np_random")
    if _seeded_by_run.get(id(core)) is core or _has_no_chosen_seed(generator):
        _seeded_by_run[id(core)] = core
        if isinstance(generator, np.random.RandomState):
            core.np_random = np.random.RandomState(seed)
        else:
            gym.Env.reset(core, seed=seed)
    for place, name in enumerate(_SPACES, 1):
        if isinstance(space := getattr(core, name, None), gym.Space):
            space.seed(seed + place * 2**31)


def claim(env: Any) -> None:
    """Refuse an env that this process steps already, whatever wraps it. `release` undoes it."""
    cores = _cores(env)
    if len(set(map(id, cores))) < len(cores) or any(id(core) in _in_use for core in cores):
        raise _used_twice(cores[0])
    _in_use.update({id(core): core for core in cores if type(core).__weakrefoffset__})


def release(env: Any) -> None:
    for core in _cores(env):
        _in_use.pop(id(core), None)


def compare_copies(one: Any, other: Any) -> str | None:
    """Raise if both are the same env. Otherwise return the name of a generator that they share, or None."""
    if same := [core for core in _cores_and_held(one) if any(core is it for it in _cores_and_held(other))]:
        raise _used_twice(same[0])
    for ours, theirs in zip(layers(one), layers(other), strict=False):
        for name, value in getattr(ours, "__dict__", {}).items():
            if _is_generator(value) and value is getattr(theirs, "__dict__", {}).get(name):
                return f"{type(ours).__name__}.{name}"
    return None


class SharedState:
    """Watches the attributes of an env's classes, and the globals of their modules."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._before = {name: _mark(value) for name, value in self._shared()}

    def find(self) -> str | None:
        """Return the name of a shared value that has changed, or that is a generator and so may change at any time."""
        for name, value in self._shared():
            if _is_generator(value) or _mark(value) != self._before.get(name):
                return name
        return None

    def _shared(self) -> Iterator[tuple[str, Any]]:
        kinds = [kind for layer in layers(self._env) for kind in type(layer).__mro__]
        for kind in (kind for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES):
            used = {name for it in vars(kind).values() for name in names_in(it)}
            module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
            yield from ((f"{kind.__name__}.{name}", it) for name, it in vars(kind).items() if name[:2] != "__")
            yield from ((f"{kind.__module__}.{name}", module[name]) for name in sorted(used & module.keys()))


def _is_generator(value: Any) -> bool:
    is_global = value is np.random.mtrand._rand or value is vars(random)["_inst"]
    return not is_global and (
        isinstance(value, np.random.Generator | np.random.RandomState | random.Random | itertools.cycle)
        or (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    )


def _has_no_chosen_seed(generator: Any) -> bool:
    """Whether the generator is missing or unseeded. Given no seed, numpy takes 128 bits from the system."""
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return generator is None or (isinstance(entropy, int) and entropy >= 2**64)


def _mark(value: Any) -> Any:
    """A value that changes when `value` does, for the kinds of state that are quick to compare."""
    if isinstance(value, gym.Space):
        return value._np_random and repr(value._np_random.bit_generator.state)
    if isinstance(value, int | float | str | itertools.count):
        return repr(value)
    return len(value) if isinstance(value, list | set | dict) else None


def _cores(env: Any) -> list[Any]:
    """The innermost env, and those that it holds if it is a vector env."""
    *_, core = layers(env)
    inner = own_attribute(core, "envs", ()) if isinstance(core, gym.vector.VectorEnv) else ()
    return [core, *(it for each in inner for it in _cores(each))]


def _cores_and_held(env: Any) -> list[Any]:
    """Return `_cores`, plus the cores of any envs that are kept in attributes, as an adapter keeps them."""
    cores = _cores(env)
    held = [it for core in cores for it in getattr(core, "__dict__", {}).values() if isinstance(it, gym.Env)]
    return [*cores, *(core for it in held for core in _cores(it))]


def _used_twice(env: Any) -> ConfigError:
    return ConfigError(
        f"the same {type(env).__name__} object was given for several envs, so each would step and reset the others' "
        "episodes. Build a new env in each call, as in `lambda: MyEnv()`."
    )
