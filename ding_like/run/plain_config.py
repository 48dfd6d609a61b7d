"""A config in the form that the run folder stores."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ding_like.errors import ConfigError

MAX_VALUES = 100_000
MAX_DEPTH = 32
AS_COMPILED = "_as_compiled"
"""The attribute in which a config keeps the values that `compile_config` gave it."""


def plain(layer: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that holds only what `config.yaml` can store."""
    copied: dict[str, Any] = _plain(layer, (), itertools.count())
    return copied


def _plain(value: Any, path: tuple[str, ...], seen: Iterator[int]) -> Any:
    # Counted as it is copied, since YAML's aliases let a small file stand for a huge or endless value.
    if next(seen) > MAX_VALUES or len(path) > MAX_DEPTH:
        raise ConfigError(f"a config holds at most {MAX_VALUES:,} values, nested at most {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        # Not value.items(): in an EasyDict a key named `items` hides that method.
        for key in value:
            if not isinstance(key, str):
                raise ConfigError(f"the key {key!r} under {'.'.join(path) or 'the top'} is no string. Quote it.")
        return {str(key): _plain(value[key], (*path, key), seen) for key in value}
    if isinstance(value, list | tuple):
        items = [_plain(item, (*path, str(index)), seen) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise ConfigError(
        f"{'.'.join(path)} is a {type(value).__name__}, but a config holds only numbers, strings, lists and dicts. "
        "To give an env other objects, build it in a function and name that as module:callable."
    )


def before_script(cfg: Any) -> dict[str, Any]:
    """The first values of the keys that were changed after `compile_config`."""
    now = plain(cfg)
    return _replaced(plain(vars(cfg).get(AS_COMPILED, now)), now)


def _replaced(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in then if isinstance(then[key], dict) and isinstance(now.get(key), dict)}
    changed = [key for key in then if as_stored(then[key]) != as_stored(now.get(key))]
    return {key: _replaced(then[key], now[key]) if key in both else then[key] for key in changed}


def as_stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
