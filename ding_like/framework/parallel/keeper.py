"""What a launcher writes into the run folder for nodes that cannot: they are dead, or on another host."""

import logging
import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ding_like.errors import DingLikeError
from ding_like.framework.activity import CLOSING_GRACE_S, GRACE_S
from ding_like.framework.parallel.alarm import Alarm
from ding_like.framework.threads import in_thread
from ding_like.run.folder import RunFolder
from ding_like.run.logs import open_log, write_status

logger = logging.getLogger("ding_like")


class Keeper:
    """It writes on a thread: a dead file system would hold the launcher where no signal handler runs."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm
        self._waiting: queue.SimpleQueue[tuple[str, int, str, Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._run_dir, self._written, self._abandoned = "", 0, False

    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None:
        self._run_dir = run_dir
        self._waiting.put((run_dir, node, kind, value))
        self._thread = self._thread or in_thread("keeper", self._write_all)

    def close(self) -> None:
        """It waits for as long as the writes get on."""
        self._waiting.put(None)
        still_s = 0.0
        while self._thread is not None and self._thread.is_alive():
            if still_s >= (CLOSING_GRACE_S if self._alarm.signum is None else GRACE_S):
                self._abandoned = True
                logger.warning(
                    "A write into %s has hung for %g s. Its logs and status may be behind.", self._run_dir, still_s
                )
                return
            before = self._written
            self._thread.join(GRACE_S)
            still_s = still_s + GRACE_S if self._written == before else 0

    def _write_all(self) -> None:
        while not self._abandoned and (entry := self._waiting.get()):
            _write(*entry)
            self._written += 1


def _write(run_dir: str, node: int, kind: str, value: Any) -> None:
    """A full disk is reported by the files that matter more."""
    with suppress(OSError, DingLikeError):
        match kind:
            case "log":
                with open_log(Path(run_dir), node) as file:
                    file.write(value)
            case "status":
                write_status(Path(run_dir), node, value)
            case "mark":
                RunFolder(Path(run_dir)).mark(value)
