"""The values that a sweep gives to its keys."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ding_like.config.sources import read_value, split_assignment, with_absolute_paths
from ding_like.entry.results.groups import Settings
from ding_like.errors import ConfigError
from ding_like.run.plain_config import plain
from ding_like.values.tree import nested

_NUMBER = r"[-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*(\.\.+)\s*({_NUMBER})\s*(?::\s*(\w*)\s*)?", re.IGNORECASE)
_LOG_FROM = 10 - 1e-9
"""The ratio of a range's ends from which it is sampled by its logarithm: ten, whatever the rounding."""


class Range(NamedTuple):
    low: float
    high: float
    is_log: bool

    def __str__(self) -> str:
        return f"{self.low!r}..{self.high!r}:{'log' if self.is_log else 'linear'}"


Space = dict[str, Range | list[Any]]


def split_flags(texts: Iterable[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for text in texts:
        key, values = split_assignment(text, "--vary takes KEY=A,B or KEY=LOW..HIGH, such as learn.epochs=4,10")
        if key in given:
            raise ConfigError(f"--vary {key} stands twice. List all its values once, with commas between them.")
        given[key] = values
    return given


def read_space(given: Mapping[str, Any]) -> Space:
    """Each key has a list, or the text that `--vary` takes."""
    for key, other in itertools.permutations(given, 2):
        if other.startswith(f"{key}."):
            raise ConfigError(f"{other} is a part of {key}, so vary only one of them")
    if "seed" in given:
        raise ConfigError("--seeds N gives each setting N seeds, from --seed on. Leave seed out of --vary.")
    return {key: _values_of(key, values) for key, values in given.items()}


def as_stored(space: Space) -> dict[str, Any]:
    """What `read_space` takes back."""
    return {key: str(values) if isinstance(values, Range) else values for key, values in space.items()}


def landmarks(space: Space) -> dict[str, list[Any]]:
    """Each key's listed values, or its range's ends."""
    return {key: [it.low, it.high] if isinstance(it, Range) else it for key, it in space.items()}


def grid(space: Space) -> list[Settings]:
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*landmarks(space).values())]


def layers_of(settings: Settings) -> list[tuple[str, Mapping[str, Any]]]:
    return [("--vary", nested(settings))]


def _values_of(key: str, values: Any) -> Range | list[Any]:
    if isinstance(values, str):
        if match := _RANGE.fullmatch(values):
            return _range_of(key, *match.groups())
        values = read_value(f"[{values}]", f"--vary {key}")
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
        raise ConfigError(f"{key} needs a list of values or a range such as '1e-4..1e-2', but has {values!r:.80}")
    found: list[Any] = with_absolute_paths(plain({key: list(values)}))[key]
    return found


def _range_of(key: str, first: str, dots: str, last: str, scale: str | None) -> Range:
    if dots != "..":
        raise ConfigError(f"the range of {key} has {len(dots)} dots. Write two, as in 0..0.5 or 1e-4..1e-2.")
    low, high = (int(it) if it.lstrip("+-").isdecimal() else float(it) for it in (first, last))
    if not -math.inf < low < high < math.inf:
        raise ConfigError(f"the range of {key} must rise, but goes from {first} to {last}")
    if scale is None:
        return Range(low, high, low > 0 and high >= _LOG_FROM * low)
    if scale.lower() not in ("log", "linear"):
        raise ConfigError(f"the range of {key} may end in :log or :linear, but not in :{scale}")
    if scale.lower() == "log" and low <= 0:
        raise ConfigError(f"the range of {key} is logarithmic, so it must begin above 0")
    return Range(low, high, scale.lower() == "log")
