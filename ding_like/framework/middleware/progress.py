"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from ding_like.config import NO_LIMIT

_BAR_EVERY_S, _LINE_EVERY_S = 0.1, 5.0
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own is a named semaphore, which a killed node would leak


class Progress:
    def __init__(self, scores: Callable[[], str]) -> None:
        self._total, self._scores = 0, scores
        self._bar: Any = None
        self._first: tuple[int, float] | None = None
        self._latest = (0, 0.0)
        self._next_at = 0.0

    def show(self, steps: int, total: int) -> None:
        self._latest = steps, now = steps, time.perf_counter()
        if self._first is None:
            self._first, self._total = self._latest, total
            if sys.stderr.isatty() and total < NO_LIMIT:
                self._bar = _Bar(
                    total=self._total, initial=min(steps, self._total), bar_format=_BAR_FORMAT, dynamic_ncols=True
                )
        if now >= self._next_at:
            self._next_at = now + (_LINE_EVERY_S if self._bar is None else _BAR_EVERY_S)
            self._draw(self._first)

    def close(self) -> None:
        if self._first is not None:
            self._draw(self._first)
        if self._bar is not None:
            self._bar.close()
        self._first = self._bar = None

    def _draw(self, first: tuple[int, float]) -> None:
        steps, now = self._latest
        speed = (steps - first[0]) / (now - first[1]) if now > first[1] else 0
        if self._bar is None:
            budget = f"/{self._total:,}" * (self._total < NO_LIMIT)
            parts = [f"{steps:,}{budget} steps", f"{speed:,.0f} steps/s" * bool(speed), self._scores()]
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)
        else:  # short enough for 80 columns
            parts = [f"{_short(steps)}/{_short(self._total)}", f"{_short(speed)}/s" * bool(speed), self._scores()]
            self._bar.n = min(steps, self._total)
            self._bar.set_description_str(", ".join(filter(None, parts)))


def _short(number: float) -> str:
    return re.sub(r"\.0+(?!\d)", "", tqdm.format_sizeof(number))
