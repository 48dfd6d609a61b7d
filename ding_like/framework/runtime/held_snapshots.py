"""Sends a snapshot to a node only once, at whatever depth of a field's dicts it lies."""

from collections.abc import Iterator, Sequence
from typing import Any

from ding_like.values.packing import MAX_DEPTH, Snapshot


def _snapshots_in(fields: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Snapshot]]:
    """The snapshots in nested dicts, each with its keys."""
    for key, value in fields.items():
        if type(value) is Snapshot:
            yield (*path, key), value
        elif type(value) is dict and len(path) < MAX_DEPTH:
            yield from _snapshots_in(value, (*path, key))


def _with_value(fields: dict[Any, Any], path: Sequence[Any], value: Any) -> dict[Any, Any]:
    """A copy of nested dicts with another value under these keys."""
    return fields | {path[0]: _with_value(fields[path[0]], path[1:], value) if len(path) > 1 else value}


class HeldSnapshots:
    """The snapshots that a node has from earlier tickets. The sender and the receiver each keep such a list."""

    def __init__(self) -> None:
        self._held: dict[tuple[Any, ...], Snapshot] = {}

    def leave_out(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """The fields with None for each snapshot that the node has, and the keys of those."""
        before = self._held
        unchanged = [list(path) for path, it in self._note(fields).items() if before.get(path) is it]
        for path in unchanged:
            fields = _with_value(fields, path, None)
        return fields, unchanged

    def put_back(self, fields: dict[str, Any], unchanged: list[Any]) -> dict[str, Any]:
        for path in unchanged:
            fields = _with_value(fields, path, self._held[tuple(path)])
        self._note(fields)
        return fields

    def _note(self, fields: dict[str, Any]) -> dict[tuple[Any, ...], Snapshot]:
        found = dict(_snapshots_in(fields))
        self._held = {path: it for path, it in self._held.items() if path[0] not in fields} | found
        return found
