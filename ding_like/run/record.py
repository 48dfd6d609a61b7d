"""A run's metrics and summary."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ding_like.run.folder import RunFolder

Row = dict[str, Any]


class Record:
    """Passes metric rows to the run folder, if there is one, and to listeners, and sums the run up."""

    def __init__(self) -> None:
        self.folder: RunFolder | None = None
        self._listeners: Sequence[Callable[[Row], None]] = ()
        self._early: list[Row] = []
        self._started: float | None = None
        self._open = False
        self._last_eval: float | None = None
        self._best_eval: float | None = None

    def open(self, listeners: Sequence[Callable[[Row], None]]) -> None:
        """Start the clock, and pass on the rows that came during set-up."""
        self._listeners, self._open = listeners, True
        self._started = self._started or time.perf_counter()
        early, self._early = self._early, []
        self._pass_on(early)

    def add(self, clock: Mapping[str, Any], measurements: Sequence[Mapping[str, Any]]) -> None:
        stamp = {**clock, "wall_s": self._wall_s()}
        rows = [{**stamp, **values} for values in measurements]
        if self._open:
            self._pass_on(rows)
        else:
            self._early += rows

    def close(self, status: str, clock: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
        wall_s = self._wall_s()
        summary = {
            "status": status,
            **clock,
            "eval_return": self._last_eval,
            "best_eval_return": self._best_eval,
            "wall_s": wall_s,
            "steps_per_s": round(clock["env_step"] / wall_s, 1) if "env_step" in clock and wall_s else None,
            "device": None,
            "weights_sha256": None,
            **facts,
        }
        self._open = False
        if self.folder is not None:
            self.folder.write_summary(summary)
            self.folder.close()
        return {**summary, "run_dir": self.folder and str(self.folder.path)}

    def _pass_on(self, rows: list[Row]) -> None:
        if rows and self.folder is not None:
            self.folder.append_metrics(rows)
        for row in rows:
            if (score := row.get("eval/return")) is not None:
                self._last_eval = score
                self._best_eval = score if self._best_eval is None else max(score, self._best_eval)
            for listener in self._listeners:
                listener(row)

    def _wall_s(self) -> float:
        return 0.0 if self._started is None else round(time.perf_counter() - self._started, 4)
