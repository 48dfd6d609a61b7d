"""Checks what an env returns against its spaces, and writes it into arrays."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from numpy.typing import NDArray

from ding_like.envs.attributes import own_attribute
from ding_like.envs.spaces import MASK, Leaf, Spaces, choices_of, parts_of
from ding_like.errors import ConfigError

_AS_IN = ", as in Gymnasium"
_INFO = (dict, Mapping, type(None))
"""`dict` comes first, since asking an abstract class is slow."""
_SOURCES = {"obs": f"observation[{MASK!r}]", "info": f"info[{MASK!r}]", "method": "action_masks()"}
_MASK_NAMES = {source: f"action mask, {place}," for source, place in _SOURCES.items()}


class Breach(Exception):
    """An env broke its contract, so rebuilding it would not help. The catcher adds which env and step it was."""


def spaces_of(env: Any) -> Spaces:
    if (agents := own_attribute(env, "joined_agents")) is not None:
        spaces: Spaces = agents.joined()
        return spaces
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise ConfigError(f"an env's reset() must take the keyword `seed`{_AS_IN}") from None
    single = "single_" * hasattr(env, "single_action_space")
    return Spaces(getattr(env, f"{single}observation_space", None), getattr(env, f"{single}action_space", None))


def check_spaces(env: Any, expected: Spaces, name: str) -> None:
    if not (own := spaces_of(env)).fits(expected):
        raise ConfigError(
            f"a {name} env has the spaces {own.observation} and {own.action}, "
            f"but the policy was built for {expected.observation} and {expected.action}"
        )


def reset_result(result: Any) -> tuple[Any, Any]:
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], _INFO):
        raise ConfigError(f"an env's reset() must return (obs, info){_AS_IN}")
    return result[0], result[1] or {}


def step_result(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5 or not isinstance(result[4], _INFO):
        raise ConfigError(f"an env's step() must return (obs, reward, terminated, truncated, info){_AS_IN}")
    return result[0], result[1], result[2], result[3], result[4] or {}


def number(value: Any, name: str) -> float:
    array = numeric(value, name)
    if array.size != 1:
        raise Breach(f"its {name} has the shape {array.shape}, but must be one number")
    return float(array.item())


def write_observation(arrays: Sequence[NDArray[Any]], at: int | slice, spaces: Spaces, obs: Any) -> None:
    write_leaves(arrays, at, spaces.leaves, obs)


def write_leaves(arrays: Sequence[NDArray[Any]], at: int | slice, leaves: Sequence[Leaf], nested: Any) -> None:
    for array, leaf in zip(arrays, leaves, strict=False):
        value = nested
        for depth, key in enumerate(leaf.path):
            try:
                value = value[key]
            except (LookupError, TypeError):
                name = Leaf(leaf.path[:depth], None, leaf.whole).name
                raise Breach(f"its {name}, a {type(value).__name__}, lacks the key {key!r} of its space") from None
        if type(value) is np.ndarray and value.dtype is array.dtype and value.shape == (target := array[at, ...]).shape:
            target[...] = value
        else:
            write(array[at, ...], value, leaf.name if leaf.path else leaf.whole)


def write(target: NDArray[Any], value: Any, name: str) -> None:
    array = numeric(value, name)
    if array.shape != target.shape:  # numpy would broadcast it in silence
        raise Breach(
            f"its {name} is a {type(value).__name__} of shape {array.shape}, but must have the shape {target.shape}"
        )
    if array.dtype == target.dtype:
        target[...] = array
        return
    with np.errstate(all="ignore"):
        target[...] = array
    if target.dtype.kind != "f" and np.count_nonzero(lost := target != array):
        raise Breach(f"its {name} holds {array[lost].flat[0]}, which its space's dtype, {target.dtype}, cannot")


def find_mask(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> Any:
    """Return the action mask from the observation or the info."""
    holder = obs if spaces.mask == "obs" else info
    if not isinstance(holder, Mapping) or MASK not in holder:
        raise Breach(f"its {spaces.mask} lacks the key {MASK!r}, which it had after its first reset")
    return holder[MASK]


def write_mask(target: NDArray[np.bool_], mask: Any, spaces: Spaces) -> None:
    """A mask is flat, has a part for each of the action's components, or is nested as the action is."""
    name = _MASK_NAMES[spaces.mask or "info"]
    if type(mask) is np.ndarray or not _is_nested_like(spaces.action, mask):
        _write_flat_mask(target, mask, name)
        return
    start = 0
    for part, width in mask_parts(spaces.action, mask):
        own = target[..., start : (start := start + width)]
        own.fill(True) if part is None else _write_flat_mask(own, part, name)


def mask_parts(space: Any, mask: Any) -> Iterator[tuple[Any, int]]:
    """Yield each part of a mask, and how many values it is for. None stands for a part that the env leaves out."""
    if _is_nested_like(space, mask):
        given, parts = mask if isinstance(mask, Mapping) else dict(enumerate(mask)), parts_of(space)
        if unknown := [key for key in given if key not in parts]:
            raise Breach(f"its action mask has the key {unknown[0]!r}, but the action has only {list(parts)}")
        for key, part in parts.items():
            yield from mask_parts(part, given.get(key))
    elif width := sum(choices_of(space)):
        yield mask, width
    elif mask is not None:
        raise Breach(f"its action mask has a part for {space}, but only discrete actions can be masked. Give None.")


def _is_nested_like(space: Any, mask: Any) -> bool:
    if isinstance(space, Tuple) and isinstance(mask, tuple | list):
        return len(mask) == len(space) and not any(map(np.isscalar, mask))
    return isinstance(mask, Mapping) and isinstance(space, Dict)


def _write_flat_mask(target: NDArray[np.bool_], mask: Any, name: str) -> None:
    if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]) and target.ndim == 1:
        mask = np.concatenate([numeric(part, name).ravel() for part in mask])
    array = numeric(mask, name)
    if array.size != target.size:
        raise Breach(f"its {name} has the shape {array.shape}, but the actions need {target.shape}")
    target[...] = array = array.reshape(target.shape)
    if array.dtype.kind != "b" and np.count_nonzero(lost := target != array):
        raise Breach(f"its {name} holds {array[lost][0]}, but must be true or 1 for a legal action, and else 0")


def refuse_late_mask(spaces: Spaces, info: Mapping[str, Any]) -> None:
    if spaces.choices and MASK in info:
        raise Breach(f"its info has the key {MASK!r}, but had none after its first reset. Give the mask there too.")


def find_illegal(values: NDArray[Any], space: Any) -> tuple[tuple[int, ...], str] | None:
    """Return the index of the first value that is not finite or is outside a discrete space, and the problem."""
    if values.dtype.kind == "f":
        legal, problem = np.isfinite(values), "is not finite"
    elif isinstance(space, Discrete | MultiDiscrete):
        first, count = space.start, space.n if isinstance(space, Discrete) else space.nvec
        legal, problem = (values >= first) & (values - first < count), ""
    else:
        return None
    if np.count_nonzero(legal) == legal.size:
        return None
    return tuple(np.argwhere(~legal)[0].tolist()), problem or f"is outside {space}"


def numeric(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Breach(f"its {name} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biuf":
        hint = ". An env with several agents needs PettingZoo's API" * isinstance(value, Mapping)
        raise Breach(f"its {name} is {value!r:.80}, but must be numeric{hint}")
    return array
