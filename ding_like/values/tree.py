"""Functions over nested dicts of arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeVar

__all__: list[str] = []

Tree = dict[str, Any]
_Nest = TypeVar("_Nest")
_NODES = (dict, tuple)


def map_leaves(fn: Callable[[Any], Any], tree: _Nest) -> _Nest:
    """Apply `fn` to each leaf. `tree` may also be a single leaf, or hold tuples, as an observation may."""
    node: Any = tree
    if type(node) is dict:
        node = {key: map_leaves(fn, value) if type(value) in _NODES else fn(value) for key, value in node.items()}
    else:
        node = tuple([map_leaves(fn, value) for value in node]) if type(node) is tuple else fn(node)
    return node  # type: ignore[no-any-return]


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path. A key may hold dots itself, so two paths can be equal."""
    for key, value in tree.items():
        if type(value) is dict:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def nested(flat: Mapping[str, Any]) -> Tree:
    """Build a nested dict from values that are keyed by dotted paths."""
    tree: Tree = {}
    for path, value in flat.items():
        *parents, last = path.split(".")
        reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = value
    return tree


def with_leaves(tree: Tree, values: Iterable[Any]) -> Tree:
    """Return the structure of `tree` with `values` as its leaves, in the order of `leaves`."""
    remaining = iter(values)
    return {
        key: with_leaves(value, remaining) if type(value) is dict else next(remaining) for key, value in tree.items()
    }
