"""A run's metrics and summary."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from ding_like.errors import RunError
from ding_like.run.folder import RunFolder
from ding_like.run.rows import RESUMED, Row, step_of


class Record:
    """Passes metric rows to the run folder, if there is one, and to listeners, and sums the run up."""

    def __init__(self) -> None:
        self.folder: RunFolder | None = None
        self.config: Any = None
        self.config_before_script: dict[str, Any] = {}
        self.tensorboard = False
        self.rows: Any = 0
        """The number of lines in the metrics file. A checkpoint before format 4 gives None."""
        self._events: Any = None
        self._resumed: Row | None = None
        self._earlier_s = 0.0
        self._listeners: Sequence[Callable[[Row], None]] = ()
        self._early: list[Row] = []
        self._started: float | None = None
        self._open = False
        self._last_eval: float | None = None
        self._best_eval: float | None = None

    def open(self, listeners: Sequence[Callable[[Row], None]]) -> None:
        """Start the clock, and pass on the rows that came during set-up."""
        self._listeners, self._open = listeners, True
        early, self._early, resumed, self._resumed = self._early, [], self._resumed, None
        if self.folder is not None:
            if resumed:
                self.folder.append_metrics([resumed])
                self.rows += 1
            if self.tensorboard:
                from ding_like.run.tensorboard import EventFile  # it takes 0.1 s

                self._events = EventFile(self.folder.inside("tensorboard"), step_of(resumed) if resumed else None)
        self._started = self._started or time.perf_counter()
        self._pass_on(early)

    def add(self, clock: Mapping[str, Any], measurements: Sequence[Mapping[str, Any]]) -> None:
        stamp = {**clock, "wall_s": self._wall_s()}
        rows = [{**stamp, **values} for values in measurements]
        if self._open:
            self._pass_on(rows)
        else:
            self._early += rows

    def state_dict(self) -> dict[str, Any]:
        return {"wall_s": self._wall_s(), "eval_return": self._last_eval, "best_eval_return": self._best_eval}

    def load_state_dict(self, state: Mapping[str, Any], rows: int | None) -> None:
        self.rows, self._early = rows, []  # the metrics already have what was logged in `setup`
        self._earlier_s, self._last_eval = state["wall_s"], state["eval_return"]
        self.note_best(state["best_eval_return"])

    def note_best(self, score: float | None) -> None:
        self._best_eval = max((it for it in (score, self._best_eval) if it is not None), default=None)

    def restart_best(self, score: float | None) -> None:
        """Reset the best score after the evaluation task has changed, since earlier scores are not comparable."""
        self._best_eval = score

    def mark_resume(self, clock: Mapping[str, Any]) -> None:
        self._resumed = {**clock, "wall_s": self._earlier_s, RESUMED: 1}

    def summary(self, status: str, clock: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
        wall_s = self._wall_s()
        return {
            "status": status,
            **clock,
            "eval_return": self._last_eval,
            "best_eval_return": self._best_eval,
            "wall_s": wall_s,
            "steps_per_s": round(clock["env_step"] / wall_s, 1) if "env_step" in clock and wall_s else None,
            "device": None,
            "weights_sha256": None,
            **facts,
            "run_dir": self.folder and str(self.folder.path),
        }

    def close(self, status: str, clock: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
        summary, self._open = self.summary(status, clock, facts), False
        events, self._events = self._events, None
        if events is not None:
            events.close()
        if self.folder is not None:
            with suppress(RunError) if status == "failed" else nullcontext():  # it must not hide why the run failed
                self.folder.write_summary({key: it for key, it in summary.items() if key != "run_dir"})
        return summary | {"run_dir": self.folder and str(self.folder.path)}

    def _pass_on(self, rows: list[Row]) -> None:
        if rows and self.folder is not None:
            self.folder.append_metrics(rows)
            self.rows += len(rows)
            if self._events is not None:
                self._events.add(rows)
        for row in rows:
            if (score := row.get("eval/return")) is not None:
                self._last_eval = None if math.isnan(score) else score
                self.note_best(self._last_eval)
            for listener in self._listeners:
                listener(row)

    def _wall_s(self) -> float:
        return round(self._earlier_s + (0.0 if self._started is None else time.perf_counter() - self._started), 4)
