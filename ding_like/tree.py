"""Nested dicts of arrays."""

from collections.abc import Callable, Iterator
from typing import Any

__all__: list[str] = []

Tree = dict[str, Any]


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    return {key: map_leaves(fn, value) if type(value) is dict else fn(value) for key, value in tree.items()}


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path."""
    for key, value in tree.items():
        if type(value) is dict:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
