"""The run folder. The lead node alone writes it while the run lives."""

import itertools
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ding_like.errors import RunError, UsageError
from ding_like.run.files import write_atomically
from ding_like.run.yaml_text import Dumper

_METRICS, _SUMMARY = "metrics.jsonl", "summary.json"
_ENTRIES = ("config.yaml", _METRICS, "nodes.json", _SUMMARY, "ckpt", "logs")
_encode_row = json.JSONEncoder(allow_nan=False).encode


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics: Any = None

    @classmethod
    def create(cls, path: str | None, label: str) -> "RunFolder":
        """Claim `path`, or a new folder under `runs/`."""
        try:
            folder = _fresh_folder(label) if path is None else Path(path).expanduser().absolute()
            folder.mkdir(parents=True, exist_ok=True)
            if taken := [name for name in _ENTRIES if (folder / name).exists()]:
                raise UsageError(
                    f"{folder} already holds {taken[0]}, and a run overwrites nothing. Choose another folder."
                )
            # Of two runs that start at once, only one can create this file.
            (folder / _METRICS).touch(exist_ok=False)
        except OSError as error:
            raise UsageError(f"cannot make the run folder: {error}. Choose another with --run-dir.") from error
        return cls(folder)

    def write_config(self, config: Mapping[str, Any]) -> None:
        text = yaml.dump(config, Dumper=Dumper, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text.encode())

    def write_nodes(self, nodes: Sequence[Mapping[str, Any]]) -> None:
        self._write_json("nodes.json", nodes)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json(_SUMMARY, _finite(summary))

    def append_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        try:
            lines = [_encode_row(row) for row in rows]
        except ValueError:
            lines = [_encode_row(_finite(row)) for row in rows]
        try:
            self._metrics = self._metrics or (self.path / _METRICS).open("ab")
            self._metrics.write("\n".join([*lines, ""]).encode())
            self._metrics.flush()
        except OSError as error:
            raise RunError(f"cannot write {self.path / _METRICS}: {error.strerror}") from error

    def close(self) -> None:
        metrics, self._metrics = self._metrics, None
        if metrics is not None:
            metrics.close()

    def mark(self, status: str) -> None:
        """Set the summary's status from outside, once the lead is gone: it may have died without writing one."""
        path = self.path / _SUMMARY
        self.write_summary({**(json.loads(path.read_bytes()) if path.exists() else {}), "status": status})

    def _write_json(self, name: str, value: object) -> None:
        write_atomically(self.path / name, json.dumps(value, indent=2).encode() + b"\n")


def _fresh_folder(label: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", label)[:80] + time.strftime("-%Y%m%d-%H%M%S")
    runs = Path("runs").absolute()
    runs.mkdir(exist_ok=True)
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
