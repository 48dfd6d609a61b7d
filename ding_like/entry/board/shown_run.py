"""One run's files, as the board reads them again and again."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from ding_like.entry.results.curves import RETURN, Curves
from ding_like.entry.results.groups import Settings, read_settings
from ding_like.entry.status import node_status, status_of
from ding_like.run.folder import CONFIG, METRICS, NODES, PLAN, SUMMARY, RunFolder
from ding_like.system.activity import WAITING, describe_time

LOG_BYTES = 32 * 1024
_READ = (CONFIG, METRICS, NODES, PLAN, SUMMARY, "logs", "status")


class ShownRun:
    def __init__(self, path: Path, root: Path) -> None:
        self.path, self._root, self._folder = path, root, RunFolder(path)
        self.name = path.name if path == root else path.relative_to(root).as_posix()
        self._settings: tuple[object, Settings] = None, {}

    def stays_inside(self) -> bool:
        """False if a link would lead a read out of the board's folder."""
        paths = [*(self.path / name for name in _READ), *self.path.glob("logs/*"), *self.path.glob("status/*")]
        return all(path.resolve().is_relative_to(self._root) for path in paths if path.is_symlink())

    @property
    def settings(self) -> Settings:
        if (stamp := (self._changed_at(CONFIG), self._changed_at(PLAN))) != self._settings[0]:
            self._settings = stamp, read_settings(self._folder)
        return self._settings[1]

    @cached_property
    def evaluations(self) -> Curves:
        return Curves(self._folder, RETURN)

    def all_curves(self) -> Curves:
        return Curves(self._folder)

    def facts(self) -> dict[str, Any]:
        status, settings = status_of(self._folder), self.settings
        clock = "train_iter" if settings.get("max_train_iter") else "env_step"
        return status | {
            "name": self.name,
            "algo": settings.get("algo"),
            "env": settings.get("env.id"),
            "seed": settings.get("seed"),
            "steps": status[clock],
            "budget": settings.get(f"max_{clock}"),
            "changed_at": self._changed_at(METRICS),
        }

    def times(self, node_id: int) -> list[dict[str, Any]]:
        """Where a node's time has gone, the largest share first."""
        spent = node_status(self._folder, node_id).get("spent", {})
        total = sum(spent.values()) or 1
        return [
            {"what": describe_time(label), "share": seconds / total, "waits": label.startswith(WAITING)}
            for label, seconds in sorted(spent.items(), key=lambda item: -item[1])
        ]

    def plan(self) -> list[dict[str, Any]]:
        return self._folder.read_json(PLAN) or []

    def config(self) -> str:
        return self._end_of(CONFIG)

    def log(self, node_id: int) -> str:
        return self._end_of(f"logs/node-{int(node_id)}.log")

    def _end_of(self, name: str) -> str:
        if not (self.path / name).is_file():
            return ""
        with (self.path / name).open("rb") as file:
            if os.fstat(file.fileno()).st_size > LOG_BYTES:
                file.seek(-LOG_BYTES, os.SEEK_END)
            return file.read(LOG_BYTES).decode(errors="replace")

    def _changed_at(self, name: str) -> float | None:
        return (self.path / name).stat().st_mtime if (self.path / name).exists() else None
