"""Puts a checkpoint and the files that it lists in place, in an order that a crash cannot break."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ding_like.run.checkpoint import write_checkpoint
from ding_like.run.files import sync_folder, writing
from ding_like.values.packing import clone

IN_BACKGROUND_BYTES = 16 * 2**20


class Bulk(Protocol):
    """State that is too large to copy."""

    @property
    def missing_bytes(self) -> int: ...
    def write(self) -> None: ...
    def release(self) -> None: ...
    def prune(self) -> None: ...


class Saves:
    """Writes checkpoints one at a time. A large save runs on a background thread."""

    def __init__(self) -> None:
        self._running: Future[None] | None = None

    def begin(self, path: Path, state: dict[str, Any], bulks: Sequence[Bulk]) -> None:
        if sum(bulk.missing_bytes for bulk in bulks) < IN_BACKGROUND_BYTES:
            _save(path, state, bulks)
        else:
            thread = ThreadPoolExecutor(1, "ding_like-save")
            self._running = thread.submit(_save, path, clone(state), bulks)
            thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._running is not None and self._running.done():
            self.finish()

    def finish(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()


def _save(path: Path, state: dict[str, Any], bulks: Sequence[Bulk]) -> None:
    try:
        with suppress(OSError):  # the writes report it
            path.parent.mkdir(exist_ok=True)
        for bulk in bulks:
            bulk.write()
    finally:
        for bulk in bulks:
            bulk.release()
    write_checkpoint(path, state)
    sync_folder(path.parent)
    with writing(path.parent):
        for bulk in bulks:
            bulk.prune()
