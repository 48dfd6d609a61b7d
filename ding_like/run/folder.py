"""The run folder. The lead node writes it, under a lock, and each node its own log and status."""

import errno
import itertools
import json
import logging
import math
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from ding_like.errors import UsageError
from ding_like.run.files import open_appending, owners, write_atomically, writing
from ding_like.run.handle import FolderHandle, FolderRef
from ding_like.run.rescue import OpenFiles
from ding_like.run.yaml_text import Dumper

logger = logging.getLogger("ding_like")

CONFIG, METRICS, NODES, SUMMARY = "config.yaml", "metrics.jsonl", "nodes.json", "summary.json"
BEFORE_SCRIPT, PLAN = "before-script.yaml", "plan.json"
_ENTRIES = (CONFIG, METRICS, NODES, SUMMARY, "ckpt", "logs", "tensorboard")
_LOCK, _LOCK_WAIT_S = ".lock", 3.0
"""Long enough for the nodes of a killed launcher to notice, and to end."""
_CHECK_EVERY_S = 1.0
_REPLACED = "The run folder %s is gone, so the run goes on in %s."
_encode_row = json.JSONEncoder(allow_nan=False).encode
UNDONE_METRICS = "metrics-undone.jsonl"


class RunFolder:
    """A run's folder. Between `lock` and `close`, it follows a rename and is replaced if it is deleted."""

    def __init__(self, path: str | Path) -> None:
        self.on_replaced: Callable[[], object] = lambda: None
        self._where = path
        self._handle: FolderHandle | None = None
        self._metrics: BinaryIO | None = None
        self._claim, self._changing = ExitStack(), threading.RLock()
        self._check_at = 0.0
        self._left_as: tuple[int, ...] | None = None
        """The state of the metrics at `close`, by which a later `task.run()` knows the folder."""

    @property
    def path(self) -> Path:
        """The folder's current path. Use `inside` to write, since another folder may take this path at any moment."""
        self.replace_if_lost()
        return self._handle.path if self._handle else Path(self._where)

    @property
    def ref(self) -> str:
        """A reference by which another process can find the folder."""
        return self._handle.ref if self._handle else str(self._where)

    def inside(self, name: str) -> Path:
        """A path that leads into this folder until `close`. For a message, pass it through `readable`."""
        self.replace_if_lost()
        return (self._handle.root if self._handle else Path(self._where)) / name

    @classmethod
    def create(cls, path: str | None, label: str, home: str | None = None) -> "RunFolder":
        """Claim `path`, or a new folder under `runs/`, in `home` or the current folder."""
        try:
            base = Path(home or "").absolute()
            folder = fresh_folder(base / "runs", label) if path is None else base / Path(path).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            if taken := [name for name in _ENTRIES if (folder / name).exists()]:
                raise UsageError(
                    f"{folder} already holds {taken[0]}, and a run overwrites nothing. "
                    "Choose another folder, or go on with that run with --resume."
                )
            # Of two runs that start at once, only one can create this file.
            (folder / METRICS).touch(exist_ok=False)
        except OSError as error:
            raise UsageError(f"cannot make the run folder: {error}. Choose another with --run-dir.") from error
        return cls(folder)

    @staticmethod
    def holds_run(path: str | Path) -> bool:
        return any((Path(path).expanduser() / name).exists() for name in (CONFIG, METRICS, "ckpt"))

    @classmethod
    def find(cls, path: str | Path) -> "RunFolder":
        if isinstance(path, FolderRef):  # a restart, whose folder may have another name by now
            return cls(path)
        folder = Path(path).expanduser().absolute()
        if not cls.holds_run(folder):
            inside = sorted(found.parent for found in folder.glob(f"*/{METRICS}"))
            inside += [around for around in folder.parents[:2] if (around / METRICS).exists()]
            hint = f" Did you mean {inside[-1]}?" if inside else ""
            raise UsageError(f"{folder} {'holds no run' if folder.exists() else 'does not exist'}.{hint}")
        return cls(folder)

    def lock(self) -> None:
        """Lock the folder until `close`, or until this process ends."""
        if self._handle is not None:
            return
        try:
            with ExitStack() as undo:
                handle = undo.enter_context(self._open())
                self._take(handle)
                undo.pop_all()
        except OSError as error:
            raise UsageError(f"cannot write the run folder {self._where}: {error.strerror}") from None
        self._handle, self._open_files, owners[handle.root] = handle, OpenFiles(handle.root), self
        self._open_files.refresh()

    def replace_if_lost(self) -> bool:
        """If the folder has been deleted, go on in a new one beside it, and return True."""
        with self._changing:
            if (handle := self._handle) is None or any(_is_file(handle.root / it, self._own[it]) for it in self._own):
                return False
            lost = handle.path
            with writing(lost):
                new = _folder_beside(lost)
                self._claim.close()
                handle.switch_to(new)
                self._open_files.copy_back()
                self._take(handle)
            self._open_files.refresh()
        self.on_replaced()
        logger.warning(_REPLACED, lost, new)
        return True

    def note_file(self, path: Path, appended: BinaryIO | None = None) -> None:
        with self._changing:
            if self._handle is not None:
                if appended is not None:
                    self._open_files.follow(path, appended)
                if len(path.relative_to(self._handle.root).parts) <= 2:  # no part of a replay
                    self._open_files.refresh()

    def reopen(self, rows: int | None) -> int:
        """Prepare for a resume: remove the summary, keep the first `rows` of the metrics, and return their number.

        The run repeats what later rows describe, so those move to a file of their own.
        """
        with writing(metrics := self.inside(METRICS)), metrics.open("a+b") as file:
            file.seek(0)
            lengths = [len(line) for line in itertools.islice(file, rows) if line.endswith(b"\n")]
            file.seek(sum(lengths))
            if undone := [line for line in file if line.endswith(b"\n")]:
                with self.inside(UNDONE_METRICS).open("ab") as other:
                    other.writelines(undone)
            file.truncate(sum(lengths))
            self.inside(SUMMARY).unlink(missing_ok=True)
        return len(lengths)

    def checkpoint(self, which: str) -> Path:
        return self.inside(f"ckpt/{which}.safetensors")

    def write_config(self, config: Mapping[str, Any], before_script: Mapping[str, Any] | None = None) -> None:
        for name, content in {BEFORE_SCRIPT: before_script or {}, CONFIG: config}.items():
            if content or self.inside(name).exists():
                text = yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True).encode()
                write_atomically(self.inside(name), b"# crc32 %08x\n%s" % (zlib.crc32(text), text))

    def is_intact(self, name: str) -> bool:
        """Whether a file from `write_config` matches the checksum in its first line."""
        first, _, text = (self.path / name).read_bytes().partition(b"\n")
        return first == b"# crc32 %08x" % zlib.crc32(text)

    def write_nodes(self, nodes: Sequence[Mapping[str, Any]]) -> None:
        self._write_json(NODES, nodes)

    def write_plan(self, stages: Sequence[Mapping[str, Any]]) -> None:
        self._write_json(PLAN, stages)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json(SUMMARY, _finite(summary))

    def append_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        try:
            lines = [_encode_row(row) for row in rows]
        except ValueError:
            lines = [_encode_row(_finite(row)) for row in rows]
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + _CHECK_EVERY_S
            self.replace_if_lost()
        self._metrics = file = self._metrics or open_appending(self.inside(METRICS))
        try:
            with self._changing:
                file.write("\n".join([*lines, ""]).encode())
                file.flush()
        except OSError:
            with writing(self.inside(METRICS)):
                raise

    def read_json(self, name: str) -> Any:
        """Return the content of a JSON file in the folder, or None if the file does not exist."""
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {self.path / name}: {error}") from None

    def close(self) -> None:
        with self._changing:
            metrics, handle, self._metrics, self._handle = self._metrics, self._handle, None, None
            if metrics is not None:
                with suppress(OSError):  # `append_metrics` has reported it
                    metrics.close()
            if handle is not None:
                with handle:
                    self._where, self._left_as = handle.ref, _state_of(handle.root / METRICS)
                    owners.pop(handle.root, None)
                    self._open_files.close()
                    self._claim.close()

    def mark(self, status: str) -> None:
        """Set the summary's status from outside, once the lead is gone: it may have died without writing one."""
        self.write_summary({**(self.read_json(SUMMARY) or {}), "status": status})

    def _write_json(self, name: str, value: object) -> None:
        write_atomically(self.inside(name), json.dumps(value, indent=2).encode() + b"\n")

    def _open(self) -> FolderHandle:
        if self._left_as is None:
            return FolderHandle(self._where)
        with suppress(OSError):
            if _state_of((handle := FolderHandle(self._where)).root / METRICS) == self._left_as:
                return handle
            handle.close()
        logger.warning(_REPLACED, self._where, new := _folder_beside(Path(self._where)))
        return FolderHandle(new)

    def _take(self, handle: FolderHandle) -> None:
        """Take the lock, and open the lock file and the metrics.

        The folder is this run's while either file is in it. An emptied folder may go to another run.
        """
        from filelock import FileLock, Timeout

        lock = FileLock(handle.root / _LOCK, thread_local=False)
        try:
            lock.acquire(_LOCK_WAIT_S)
        except Timeout:
            raise UsageError(f"another launcher is writing {handle.path}. `ditask status` shows its nodes.") from None
        with ExitStack() as claim:
            claim.callback(lock.release)
            self._own = {name: claim.enter_context((handle.root / name).open("ab")) for name in (_LOCK, METRICS)}
            self._claim = claim.pop_all()


def _is_file(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except OSError as error:  # any other error is for the write to report
        return error.errno not in (errno.ENOENT, errno.ESTALE)


def _state_of(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _folder_beside(lost: Path) -> Path:
    return fresh_folder(lost.parent, f"{lost.name}-rescued")


def fresh_folder(runs: Path, label: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", label)[:80] + time.strftime("-%Y%m%d-%H%M%S")
    runs.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        folder = runs / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _finite(row: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity with None, since JSON has neither."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
