"""A run's metrics as curves and scores."""

import json
import logging
import math
from array import array
from collections import defaultdict
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ding_like.errors import UsageError
from ding_like.run.folder import METRICS, RunFolder
from ding_like.run.rows import RESUMED, STAMPS, Row, step_of

logger = logging.getLogger("ding_like")

RETURN = "eval/return"
POINTS = 100
"""A longer curve is averaged over so many windows."""
Curve = tuple[NDArray[Any], NDArray[Any]]


class Curves:
    """The metrics of a run, without those that a resume has undone."""

    def __init__(self, folder: RunFolder, only: str | None = None) -> None:
        """With `only`, rows that lack this metric are skipped unparsed."""
        self._path = folder.path / METRICS
        self._wanted = json.dumps(only).encode() if only else b""
        self._start_again()
        self.refresh()

    @property
    def names(self) -> list[str]:
        return sorted(name for name, points in self._points.items() if points)

    def refresh(self) -> Self:
        """Read the rows that have come since the last call, except a last one that is still being written."""
        try:
            with self._path.open("rb") as file:
                file.seek(self.bytes_read - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # a resume has cut the file
                    self._start_again()
                    file.seek(0)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._take(line)
        except OSError as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror}") from None
        return self

    def curve(self, name: str) -> Curve | None:
        """The steps and the values, if the run has logged a finite one."""
        steps, values = self._columns(name)
        if not (is_finite := np.isfinite(values)).any():
            return None
        steps, values = steps[is_finite], values[is_finite]
        windows = steps if len(np.unique(steps)) <= POINTS else np.ceil(steps / steps.max() * POINTS)
        _, window, counts = np.unique(windows, return_inverse=True, return_counts=True)
        return np.bincount(window, steps) / counts, np.bincount(window, values) / counts

    def score(self, name: str) -> float | None:
        """The last evaluation's value, or of any other metric the mean over the last tenth. None unless finite."""
        steps, values = self._columns(name)
        if not len(steps):
            return None
        score = float(values[steps >= steps.max() * (1 if name.startswith("eval/") else 0.9)].mean())
        return score if math.isfinite(score) else None

    def _start_again(self) -> None:
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        """Steps and values by turns."""
        self.bytes_read, self._lines, self._last_line = 0, 0, b""

    def _take(self, line: bytes) -> None:
        self.bytes_read, self._lines, self._last_line = self.bytes_read + len(line), self._lines + 1, line
        if self._wanted in line or RESUMED.encode() in line:
            try:
                self._add(dict(json.loads(line)))
            except (ValueError, TypeError):
                logger.warning("Line %d of %s is damaged, and is left out.", self._lines, self._path)

    def _add(self, row: Row) -> None:
        step = step_of(row)
        if RESUMED in row:
            for name in self._points:
                points = self._columns(name).T
                self._points[name] = array("d", points[points[:, 0] <= step].tobytes())
            return
        for name, value in row.items():
            if name not in STAMPS:
                self._points[name].extend((step, math.nan if value is None else float(value)))

    def _columns(self, name: str) -> NDArray[Any]:
        return np.array(self._points.get(name, ())).reshape(-1, 2).T
