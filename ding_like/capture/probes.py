"""Reads many Python values, and later tells quickly whether they are still the very same."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

Probe = tuple[Callable[..., Any], list[Any], list[Any], list[Any]]
"""A function, its first and any second argument in each call, and what those calls gave."""


def probe(read: Callable[..., Any], owners: Iterable[Any], keys: Iterable[Any] = ()) -> Probe:
    """`read` gives a number, a text, a list of objects, or any other object. Objects count by their identity."""
    owners, keys = list(owners), list(keys)
    return read, owners, keys, list(map(read, owners, *[keys] * bool(keys)))


def all_hold_in_python(probes: list[Probe]) -> bool:
    return all(all(map(_is_same, probe(read, owners, keys)[-1], seen)) for read, owners, keys, seen in probes)


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if type(now) is list:
        return len(now) == len(then) and all(map(is_, now, then))
    return type(now) in (int, str) and bool(now == then)


all_hold: Callable[[list[Probe]], bool]
try:
    from ding_like.capture._probes import all_hold  # type: ignore[import-not-found,no-redef]
except ImportError:  # building it takes a C compiler and Python's headers
    all_hold = all_hold_in_python
