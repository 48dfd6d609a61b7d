"""A sweep's one progress bar. Without a terminal or a notebook, a line for each run that ends."""

import sys
import threading
from collections import Counter

from tqdm import tqdm

from ding_like.run.sweep_folder import Entry, SweepFolder

_FORMAT = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own is a named semaphore, which a killed sweep would leak


class Progress:
    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self._bar = folder, None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            done, counts = folder.progress(), self._counts()
            self._bar = _Bar(desc=counts, total=1, initial=done, bar_format=_FORMAT, dynamic_ncols=True, smoothing=0)

    def draw(self) -> None:
        if self._bar is not None:
            self._bar.n = self._folder.progress()
            self._bar.set_description_str(self._counts())

    def note_end(self, entry: Entry) -> None:
        detail = entry.error.partition("\n")[0] if entry.error else "" if entry.score is None else f"{entry.score:.5g}"
        line = f"{entry.name} {entry.status}{': ' * bool(detail)}{detail}"
        if self._bar is None or entry.error:
            self.say(f"{self._folder.ended()}/{self._folder.planned} done. {line}")
        self.draw()

    def say(self, line: str) -> None:
        _Bar.write(line, sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self.draw()
            self._bar.close()

    def _counts(self) -> str:
        counts = Counter(entry.status for entry in self._folder.entries.values())
        others = [f"{counts[status]} {status}" for status in ("pruned", "failed") if counts[status]]
        return ", ".join([f"{self._folder.ended()}/{self._folder.planned} runs", *others])
