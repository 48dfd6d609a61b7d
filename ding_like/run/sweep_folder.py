"""A sweep's folder: what the sweep is, and the state of each of its runs, beside the runs' own folders."""

import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from ding_like.errors import UsageError
from ding_like.run.files import write_atomically

SWEEP, BEST, STUDY, TRIALS = "sweep.json", "best.yaml", "study.db", "trials"
_LOCK, _LOCK_WAIT_S = ".lock", 3.0
_ENDED = ("finished", "pruned", "failed")


@dataclass
class Entry:
    """One run of a sweep."""

    name: str
    """Its folder, inside the sweep's."""
    settings: dict[str, Any]
    seed: int
    status: str = "waiting"
    """Later `running`, and then `finished`, `pruned`, `failed` or `interrupted`."""
    progress: float = 0.0
    score: float | None = None
    steps: int | None = None
    error: str | None = None


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads((path / SWEEP).read_bytes()) if (path / SWEEP).exists() else {}
            self.entries = {it["name"]: Entry(**it) for it in stored.get("runs", ())}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"cannot read {path / SWEEP}: {error}") from None
        self.definition: dict[str, Any] = stored.get("definition", {})
        self.status: str = stored.get("status", "running")
        self.planned: int = stored.get("planned", 0)
        """How many runs the sweep will have had at its end."""
        self.writer: dict[str, Any] = stored.get("writer", {})
        """The `host`, `pid` and `born` of the process that wrote the file."""
        self.saved_at = 0.0

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator["SweepFolder"]:
        lock = FileLock(path / _LOCK, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire(_LOCK_WAIT_S)
        except Timeout:
            raise UsageError(f"another sweep is running in {path}") from None
        except OSError as error:
            raise UsageError(f"cannot write the sweep's folder {path}: {error.strerror}") from None
        try:
            yield cls(path)
        finally:
            lock.release()

    @staticmethod
    def is_empty(path: Path) -> bool:
        return not path.is_dir() or all(it.name.startswith(".") for it in path.iterdir())

    def entry(self, name: str, settings: dict[str, Any], seed: int) -> Entry:
        """The stored entry of this name, or a new one."""
        return self.entries.setdefault(name, Entry(name, settings, seed))

    def ended(self) -> int:
        return sum(entry.status in _ENDED for entry in self.entries.values())

    def progress(self) -> float:
        """The share of the sweep that is done."""
        done = sum(1 if entry.status in _ENDED else entry.progress for entry in self.entries.values())
        return min(done / max(self.planned, 1), 1)

    def remove_if_unused(self) -> None:
        if self.is_empty(self.path):
            shutil.rmtree(self.path, ignore_errors=True)

    def mark(self, status: str) -> None:
        """Save the sweep's status, at a moment when none of its runs is running."""
        self.status = status
        for entry in self.entries.values():
            entry.status = "interrupted" if entry.status == "running" else entry.status
        self.save()

    def save(self) -> None:
        writer = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        content = {"status": self.status, "planned": self.planned, "writer": writer, "definition": self.definition}
        content["runs"] = list(map(asdict, self.entries.values()))
        write_atomically(self.path / SWEEP, json.dumps(content, indent=2).encode() + b"\n")
        self.saved_at = time.monotonic()
