"""The run folder. The lead node writes it, under a lock, and each node its own log and status."""

import itertools
import json
import logging
import math
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ding_like.errors import UsageError
from ding_like.run.files import write_atomically, writing
from ding_like.run.yaml_text import Dumper

logger = logging.getLogger("ding_like")

CONFIG, METRICS, NODES, SUMMARY = "config.yaml", "metrics.jsonl", "nodes.json", "summary.json"
BEFORE_SCRIPT = "before-script.yaml"
_ENTRIES = (CONFIG, METRICS, NODES, SUMMARY, "ckpt", "logs", "tensorboard")
_LOCK_WAIT_S = 3.0
"""Long enough for the nodes of a killed launcher to notice, and to end."""
_encode_row = json.JSONEncoder(allow_nan=False).encode


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics: Any = None
        self._lock: Any = None

    @classmethod
    def create(cls, path: str | None, label: str, home: str | None = None) -> "RunFolder":
        """Claim `path`, or a new folder under `runs/`, in `home` or the current folder."""
        try:
            base = Path(home or "").absolute()
            folder = _fresh_folder(base / "runs", label) if path is None else base / Path(path).expanduser()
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
        folder = Path(path).expanduser().absolute()
        if not cls.holds_run(folder):
            inside = sorted(found.parent for found in folder.glob(f"*/{METRICS}"))
            inside += [around for around in folder.parents[:2] if (around / METRICS).exists()]
            hint = f" Did you mean {inside[-1]}?" if inside else ""
            raise UsageError(f"{folder} {'holds no run' if folder.exists() else 'does not exist'}.{hint}")
        return cls(folder)

    def lock(self) -> None:
        """Until `close`, or this process's end."""
        from filelock import FileLock, Timeout

        if self._lock is not None:
            return
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            lock.acquire(_LOCK_WAIT_S)
        except Timeout:
            raise UsageError(f"another launcher is writing {self.path}. `ditask status` shows its nodes.") from None
        except OSError as error:
            raise UsageError(f"cannot write the run folder {self.path}: {error.strerror}") from None
        self._lock = lock

    def reopen(self) -> None:
        """For a resume. A kill may have left half a row, which the next must not be joined to."""
        with writing(self.path / METRICS), (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            (self.path / SUMMARY).unlink(missing_ok=True)

    def checkpoint(self, which: str) -> Path:
        return self.path / "ckpt" / f"{which}.safetensors"

    def write_config(self, config: Mapping[str, Any], before_script: Mapping[str, Any] | None = None) -> None:
        for name, content in {BEFORE_SCRIPT: before_script or {}, CONFIG: config}.items():
            if content or (self.path / name).exists():
                text = yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True).encode()
                write_atomically(self.path / name, b"# crc32 %08x\n%s" % (zlib.crc32(text), text))

    def is_intact(self, name: str) -> bool:
        """Whether a file from `write_config` matches the checksum in its first line."""
        first, _, text = (self.path / name).read_bytes().partition(b"\n")
        return first == b"# crc32 %08x" % zlib.crc32(text)

    def write_nodes(self, nodes: Sequence[Mapping[str, Any]]) -> None:
        self._write_json(NODES, nodes)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json(SUMMARY, _finite(summary))

    def append_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        try:
            lines = [_encode_row(row) for row in rows]
        except ValueError:
            lines = [_encode_row(_finite(row)) for row in rows]
        with writing(self.path / METRICS):
            self._metrics = self._metrics or (self.path / METRICS).open("ab")
            self._metrics.write("\n".join([*lines, ""]).encode())
            self._metrics.flush()

    def read_json(self, name: str) -> Any:
        """None if the file is not there."""
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {self.path / name}: {error}") from None

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Without a last row that is still being written."""
        try:
            with (self.path / METRICS).open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        yield from [dict(json.loads(line))] if line.endswith(b"\n") else []
                    except (ValueError, TypeError):
                        logger.warning("Line %d of %s is damaged, and is left out.", number, file.name)
        except OSError as error:
            raise UsageError(f"cannot read {self.path / METRICS}: {error.strerror}") from None

    def close(self) -> None:
        metrics, lock, self._metrics, self._lock = self._metrics, self._lock, None, None
        if metrics is not None:
            with suppress(OSError):  # `append_metrics` has reported it
                metrics.close()
        if lock is not None:
            lock.release()

    def mark(self, status: str) -> None:
        """Set the summary's status from outside, once the lead is gone: it may have died without writing one."""
        self.write_summary({**(self.read_json(SUMMARY) or {}), "status": status})

    def _write_json(self, name: str, value: object) -> None:
        write_atomically(self.path / name, json.dumps(value, indent=2).encode() + b"\n")


def _fresh_folder(runs: Path, label: str) -> Path:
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
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
