"""Lets a launcher write into the run folder for nodes that cannot, because they are dead or on another host."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ding_like.errors import DingLikeError
from ding_like.run.folder import RunFolder
from ding_like.run.handle import FolderHandle
from ding_like.run.logs import open_log, write_status
from ding_like.system.activity import CLOSING_GRACE_S, GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.signal_wakeup import SignalWakeup
from ding_like.system.threads import in_thread

logger = logging.getLogger("ding_like")

_held: ContextVar[ExitStack] = ContextVar("held")
_held_until_exit = ExitStack()


@contextmanager
def holding_folders() -> Iterator[None]:
    """Keep the folders that `hold_folder` opens until the block ends. It spans a launch with all its restarts."""
    with ExitStack() as held:
        held.callback(_held.reset, _held.set(held))
        yield


def hold_folder(ref: str) -> str:
    """Open the lead's folder in the launcher too, so that it can be found under any name once the lead is gone."""
    with suppress(OSError):
        return _held.get(_held_until_exit).enter_context(FolderHandle(ref)).ref
    return ref


class FolderWriter:
    """Writes on a thread, since a hung file system would block the launcher where no signal handler can run."""

    def __init__(self, wakeup: SignalWakeup) -> None:
        self._wakeup = wakeup
        self._waiting: queue.SimpleQueue[tuple[str, int, str, Any] | threading.Event | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._run_dir, self._closed = "", False
        self._flushed = threading.Event()
        self._flushed.set()

    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None:
        self._run_dir = run_dir
        self._waiting.put((run_dir, node, kind, value))
        self._thread = self._thread or in_thread("folder-writer", self._write_all)

    def flush(self, at_once: bool = False) -> None:
        """Wait a limited time for the queued writes. Once a write has hung, later calls do not wait for it again."""
        if self._thread is None or not self._flushed.is_set():
            return
        self._flushed, waited_s = threading.Event(), 0.0
        self._waiting.put(self._flushed)
        while not Deadline(GRACE_S).wait(self._flushed.wait):
            if (waited_s := waited_s + GRACE_S) >= CLOSING_GRACE_S or at_once or self._wakeup.at_once:
                said = "A write into %s has hung for %g s. Its logs and status may be behind."
                logger.warning(said, self._run_dir, waited_s)
                return

    def close(self) -> None:
        self.flush()
        self._closed = True  # drop the remaining writes, which might land in a later run
        self._waiting.put(None)

    def _write_all(self) -> None:
        """Write the queued entries in one batch for each file, so that a slow disk builds no backlog."""
        while not self._closed:
            entries = [self._waiting.get() for _ in range(max(self._waiting.qsize(), 1))]
            values = defaultdict(list)
            for entry in entries:
                if isinstance(entry, tuple):
                    values[entry[:3]].append(entry[3])
            for file in sorted(values, key=lambda file: file[2] != "mark"):
                if not self._closed:
                    _write(*file, values[file])
            for entry in entries:
                if isinstance(entry, threading.Event):
                    entry.set()


def _write(run_dir: str, node: int, kind: str, values: list[Any]) -> None:
    """Write one file's entries. Errors are ignored: writes of more important files report a full disk."""
    with suppress(OSError, DingLikeError), FolderHandle(run_dir) as folder:
        match kind:
            case "log":
                with open_log(folder.root, node) as file:
                    file.write("".join(values))
            case "status":
                write_status(folder.root, node, values[-1])
            case "mark":
                RunFolder(folder.root).mark(values[-1])
