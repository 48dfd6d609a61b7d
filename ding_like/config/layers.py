"""Lays one layer of a config over another."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from ding_like.config.schema import SECTIONS


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    return reduce(_overlay, layers, dict[str, Any]())


def _overlay(below: dict[str, Any], above: Mapping[str, Any], top: bool = True) -> dict[str, Any]:
    result = dict(below)
    for key, value in above.items():
        if value is None and top and key in SECTIONS:  # a heading whose lines are all commented out
            continue
        both = isinstance(value, dict) and isinstance(below.get(key), dict)
        if both and value.keys() >= {"start", "end"} and below[key].keys() <= {"start", "end", "shape", "warmup"}:
            both = False  # a whole schedule does not inherit the shape of another
        result[key] = _overlay(below[key], value, top=False) if both else value
    return result
