"""Saves and loads a replay as part files beside the checkpoint that lists them.

A save writes only the parts that are new, one at a time and straight from the ring. Training may go on meanwhile: a
push waits only if it would overwrite rows that are still to be written.
"""

import logging
import math
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ding_like.data.replay.buffer import ReplayBuffer, ring_of
from ding_like.data.replay.ring import unpacked
from ding_like.errors import UsageError, WriteError
from ding_like.run.checkpoint import read_whole, write_checkpoint
from ding_like.run.files import owner_of, sync_folder

logger = logging.getLogger("ding_like")

PART_BYTES = 8 * 2**20
Part = tuple[int, int]
"""The start and stop of a range of transitions, counted from the run's first."""


class ReplayFiles:
    def __init__(self, buffer: ReplayBuffer, folder: Path) -> None:
        self._buffer, self._folder = buffer, folder
        self._parts: list[Part] = []
        self._missing: list[Part] = []
        self._on_disk: set[Part] = set()
        self._progress = threading.Condition()
        self._needed_from: float = math.inf

    @property
    def missing_bytes(self) -> int:
        return sum(stop - start for start, stop in self._missing) * self._buffer.row_bytes

    def list_parts(self) -> dict[str, Any]:
        """Return the list of parts for the checkpoint, and protect their rows until `write` or `release` frees them."""
        held = self._buffer.held
        rows = max(PART_BYTES // max(self._buffer.row_bytes, 1), 1)
        self._forget_deleted()
        # The oldest part on disk is reused, even though the ring has overwritten its first rows.
        kept = {stop: start for start, stop in self._on_disk if start <= held.start}
        cells = range(held.start // rows * rows, held.stop, rows)
        wanted = [(max(cell, held.start), min(cell + rows, held.stop)) for cell in cells]
        self._parts = [(min(kept.get(stop, start), start), stop) for start, stop in wanted]
        self._missing = [part for part in self._parts if part not in self._on_disk]
        if self._missing:
            self._needed_from, self._buffer.before_overwriting = self._missing[0][0], self._await_written
        return {"size": self._buffer.size, "parts": [list(part) for part in self._parts]}

    def write(self) -> None:
        try:
            for part in self._missing:
                write_checkpoint(self._path(part), ring_of(self._buffer).part(*part))
                self._allow(part[1])
        except WriteError:
            for part in self._missing:  # no checkpoint lists these parts, and the disk may be full
                with suppress(OSError):
                    self._path(part).unlink()
            raise
        sync_folder(self._folder)

    def release(self) -> None:
        self._buffer.before_overwriting = None
        self._allow(math.inf)

    def prune(self) -> None:
        """Delete the part files that are no longer listed. Call this once the new checkpoint is in place."""
        self._on_disk = set(self._parts)
        listed = set(map(self._path, self._parts))
        for path in self._folder.glob("*"):
            if path not in listed and re.fullmatch(r"\.?\d+-\d+\.safetensors(\.partial)?", path.name):
                path.unlink(missing_ok=True)

    def load(self, listed: dict[str, Any], drop_damaged: bool = False) -> None:
        if listed["size"] != self._buffer.size:
            raise UsageError(
                f"the checkpoint's replay holds {listed['size']:,} steps, and this one {self._buffer.size:,}"
            )
        self._parts = [(int(start), int(stop)) for start, stop in listed["parts"]]
        for part in self._parts:
            try:
                self._buffer.put_back(part[0], unpacked(read_whole(self._path(part))))
            except UsageError as error:
                if not drop_damaged:
                    raise UsageError(f"{error}\nAdd --drop-damaged-replay to go on without its rows.") from None
                self._load_intact()
                return
        self._on_disk = set(self._parts)

    def _load_intact(self) -> None:
        """The rows get new numbers, after a gap, so that they follow each other and the next save writes them anew."""
        start, lost = self._parts[-1][1] + 1, 0
        self._buffer.restart_at(start)
        for part in self._parts:
            try:
                self._buffer.put_back(start, unpacked(read_whole(self._path(part))))
                start += part[1] - part[0]
            except UsageError:
                lost += part[1] - part[0]
        logger.warning("The run goes on without %s transitions of its replay, whose files are damaged.", f"{lost:,}")

    def _forget_deleted(self) -> None:
        """Forget the parts whose files have been deleted, so that they are written again."""
        if owner := owner_of(self._folder):
            owner.replace_if_lost()
        names = {path.name for path in self._folder.glob("*")}
        self._on_disk = {part for part in self._on_disk if self._path(part).name in names}

    def _path(self, part: Part) -> Path:
        return self._folder / f"{part[0]}-{part[1]}.safetensors"

    def _allow(self, position: float) -> None:
        with self._progress:
            self._needed_from = position
            self._progress.notify_all()

    def _await_written(self, oldest_kept: int) -> None:
        with self._progress:
            self._progress.wait_for(lambda: self._needed_from >= oldest_kept)
