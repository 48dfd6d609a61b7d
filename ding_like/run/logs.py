"""Each node's log, and its share of the one console."""

import json
import os
import shutil
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from ding_like.errors import RunError
from ding_like.run.files import write_atomically
from ding_like.run.handle import FolderHandle
from ding_like.system.terminal import CLEAR_LINE

_EARLY_LINES = 1000


class NodeLog:
    """Keeps what a node prints. Until there is a run folder, it holds the latest lines in memory."""

    def __init__(self, node_id: int, prefixed: bool) -> None:
        self.node_id, self.prefixed = node_id, prefixed
        self._folder: FolderHandle | None = None
        self._early: deque[str] = deque(maxlen=_EARLY_LINES)
        self._file: TextIO | None = None
        self._forward: Callable[[str, Any], None] | None = None
        self._lock, self._moving = threading.RLock(), threading.RLock()
        self.stdout, self.stderr = _Tee(sys.stdout, self, False), _Tee(sys.stderr, self, True)

    def note(self, text: str) -> None:
        """Write a line to the log, and not to the console."""
        with self._lock, suppress(OSError, ValueError):  # a full disk is reported by the files that matter more
            if self._forward is not None:
                self._forward("log", stamped(text))
            else:
                (self._early.append if self._file is None else self._file.write)(stamped(text))

    def note_status(self, status: Mapping[str, Any]) -> None:
        if self._forward is not None:
            self._forward("status", status)
        elif (folder := self._folder) is not None:
            with self._moving, suppress(RunError):
                if folder is self._folder:
                    write_status(folder.root, self.node_id, status)

    def forward_to(self, forward: Callable[[str, Any], None]) -> None:
        """Send the log and the status to `forward`, for a node whose run folder is on another host."""
        with self._moving, self._lock:
            self.close()
            self._forward = forward
            forward("log", "".join(self._early))
            self._early.clear()

    def move_to(self, run_dir: str) -> None:
        with self._moving, self._lock, suppress(OSError, ValueError), ExitStack() as old:
            before, self._file = self._file and old.enter_context(self._file), None
            self.close()
            self._folder, self._forward = FolderHandle(run_dir), None
            self._file = open_log(self._folder.root, self.node_id)
            if before and not os.fstat(before.fileno()).st_nlink:  # it was deleted with its folder
                before.seek(0)
                shutil.copyfileobj(before, self._file)
            self._file.writelines(self._early)
            self._early.clear()

    def flush(self) -> None:
        for stream in (self.stdout, self.stderr):
            with suppress(OSError, ValueError):
                stream.flush()

    def close(self) -> None:
        with self._moving, self._lock, suppress(OSError):
            file, folder, self._file, self._folder = self._file, self._folder, None, None
            if folder is not None:
                folder.close()
            if file is not None:
                file.close()


class _Tee:
    """Writes whole lines, so that those of several nodes do not mix."""

    def __init__(self, stream: TextIO, log: NodeLog, is_stderr: bool) -> None:
        self._stream, self._log, self._is_stderr = stream, log, is_stderr
        self._line, self._shown = "", 0
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *whole, rest = text.split("\n")
            for part in whole:
                self._line += part
                self._show("\n")
                if last := self._line.rpartition("\r")[2].rstrip():
                    self._log.note(last)
                self._line, self._shown = "", 0
            self._line += rest
        return len(text)

    def flush(self) -> None:
        with self._lock:
            self._show("")
            self._line = self._line[max(self._line.rfind("\r"), 0) :]  # of a progress bar, only its last state
            self._shown = len(self._line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _show(self, end: str) -> None:
        text = self._line[self._shown :]
        if text and not self._shown and text[0] != "\r":
            prefix = f"[node {self._log.node_id}] " if self._is_stderr and self._log.prefixed else ""
            text = CLEAR_LINE * self._stream.isatty() + prefix + text
        with suppress(OSError):  # a stream that does not go through the relay; the log still gets the line
            self._stream.write(text + end)
            self._stream.flush()


_current: list[NodeLog] = []


@contextmanager
def logging_node(node_id: int = 0, prefixed: bool = False) -> Iterator[NodeLog]:
    """This process's log. If it has none yet, what is printed meanwhile goes to a new one too."""
    if _current and threading.current_thread() is threading.main_thread():
        yield _current[0]
        return
    log = NodeLog(node_id, prefixed)
    log.note(f"node {node_id} has the pid {os.getpid()} on {socket.gethostname()}")
    try:
        if threading.current_thread() is not threading.main_thread():  # the streams are not this thread's to replace
            yield log
            return
        _current.append(log)
        with redirect_stdout(log.stdout), redirect_stderr(log.stderr):
            try:
                yield log
            finally:
                _current.pop()
                log.flush()
    finally:
        log.close()


def write_status(run_dir: Path, node_id: int, status: Mapping[str, Any]) -> None:
    """Write a node's status, stamped with this host's time, since `ditask status` reads the same clock."""
    content = json.dumps({**status, "time": time.time()}).encode()
    write_atomically(run_dir / "status" / f"node-{node_id}.json", content, durable=False)


def open_log(run_dir: Path, node_id: int) -> TextIO:
    (run_dir / "logs").mkdir(exist_ok=True)
    return (run_dir / "logs" / f"node-{node_id}.log").open("a+", buffering=1, encoding="utf-8", errors="replace")


def stamped(text: str) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
