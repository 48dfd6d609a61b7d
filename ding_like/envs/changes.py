"""Tracks a program's changes to its envs. The `best` checkpoint is valid only for the same evaluation envs."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from xxhash import xxh3_64_hexdigest

from ding_like.envs.attributes import layers, names_in
from ding_like.envs.managers.protocol import Manager
from ding_like.errors import PayloadError
from ding_like.values.packing import clone, pack

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray, list, tuple, dict, set)


class Calls:
    """Follows the calls that change an env's settings."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        """The settings that the calls have changed in the first env, as text."""
        self.made: list[dict[str, Any]] = []
        """Each such call's `name`, with `args` and `kwargs` if a checkpoint can hold them."""

    def make(self, manager: Manager, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        # A call without arguments, such as `render`, may change a helper object without changing the task.
        read = partial(_settings, method=name, depth=3 if args or kwargs else 1)
        before, results = manager.read(read), manager.call(name, args, kwargs)
        for then, now in zip(before, manager.read(read)[:1], strict=False):
            if changed := dict(now.items() - then.items() - self.settings.items()):
                self.settings |= changed
                try:
                    self.made = [*self.made, clone({"name": name, "args": list(args), "kwargs": kwargs})]
                except PayloadError:
                    self.made = [*self.made, {"name": name}]
        return results


def digest_of(attributes: dict[str, Any], lasting: dict[str, Any], calls: Calls) -> str | None:
    """Return a hash of all changes, or None if there are none. `lasting` has the `attributes` that can be saved."""
    skeleton, arrays = pack(dict(sorted(lasting.items())))
    others = {name: _text(it, getattr(it, "__dict__", "")) for name, it in attributes.items() if name not in lasting}
    texts = sorted((others | calls.settings).items())
    parts = [repr((skeleton, texts)).encode(), *(it.tobytes() for it in arrays)]
    return xxh3_64_hexdigest(b"".join(parts)) if texts or lasting else None


def _settings(env: Any, method: str, depth: int) -> dict[str, str]:
    """Return the env's plain attributes as text, except those that only `method` uses, such as a call counter."""
    every = list(layers(env))
    kinds = {kind for layer in every for kind in type(layer).__mro__}
    scopes = [*map(vars, kinds), *(getattr(sys.modules.get(kind.__module__), "__dict__", {}) for kind in kinds)]
    code = [(name, it) for scope in scopes for name, it in scope.items() if isinstance(it, FunctionType | property)]
    private = {used for name, it in code if name == method for used in names_in(it)}
    private -= {used for name, it in code if name not in (method, "__init__") for used in names_in(it)}
    found = dict(item for layer in every for item in _plain_in(layer, depth))
    return {name: text for name, text in found.items() if name.partition(".")[0] not in private}


def _plain_in(owner: Any, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, _PLAIN):
            yield name, _text(value)
        elif depth > 1 and name != "env" and not isinstance(value, gym.Space | ModuleType | type):
            yield from ((f"{name}.{inner}", text) for inner, text in _plain_in(value, depth - 1))


def _text(*values: Any) -> str:
    """Return the values' `repr` without memory addresses, which differ between equal objects."""
    return _ADDRESS.sub("", repr(values))
