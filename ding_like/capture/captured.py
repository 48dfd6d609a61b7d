"""Records a function once for each batch layout, and replays it for as long as the Python values that it read hold."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ding_like.capture import library
from ding_like.capture.recording import Recording
from ding_like.data.lazy_batch import Batch, Rows, Table, as_tree
from ding_like.system.threads import torch_threads
from ding_like.values.tree import Tree, map_leaves

logger = logging.getLogger("ding_like")

MAX_LAYOUTS = 4
_FREE_RECORDINGS, _CALLS_FOR_ANOTHER = 6, 1000
"""A recording takes as long as about fifty eager calls. So only this many may be wasted, and one more now and then."""
_COST_OF_A_FAILURE = 3
"""A call that cannot be replayed counts as this many wasted recordings, since the next is likely to fail too."""


class Settings(NamedTuple):
    """A program may change either during a run."""

    why_not: Callable[[], str | None]
    """Gives any reason to run a function eagerly."""
    torch_threads: Callable[[], int] = lambda: 1
    """For a function that stays eager, and for large operations that a replay leaves to torch."""


class Captured:
    def __init__(self, fn: Callable[[Tree], Any], what: str | None, settings: Settings, is_main: bool = False) -> None:
        """`what` names the function in notices, and None silences them.

        Only the function with `is_main` warns of what affects all functions, such as missing kernels.
        """
        self.replays = self.calls = self.recordings = 0
        self.has_replayed = False
        """Whether the latest call ran no Python."""
        self._fn, self._what, self._is_main = fn, what, is_main
        self._why_not, self._threads = settings
        self._recordings: dict[Any, Recording] = {}
        self._seen: Counter[str] = Counter()
        """A layout is recorded when it comes again, since one that never recurs is not worth it."""
        self._recorded: list[str] = []
        """The layouts that have been recorded, also before a resume."""
        self._saved_values: dict[str, dict[str, str]] = {}
        """After a resume, the values of each recording that has not been made again."""
        self._not_yet_run: set[str] = set()
        """Their layouts. The first call in a process may change Python's values, as it fills caches."""
        self._wasted, self._cause = 0, ""

    def __call__(self, batch: Batch, check_token: object = None) -> Any:
        """Pass the same `check_token` only if no other Python has run since the last call. That skips the check."""
        self.calls, self.has_replayed = self.calls + 1, False
        if self._why_not():
            return self._eagerly(batch, self._threads())
        table, index = batch if isinstance(batch, Rows) else (Table(batch), None)
        layout = table.layout, table.counts if index is None else len(index)
        if recording := self._recordings.get(layout):
            if not (changed := recording.find_change(check_token)):
                self.replays, self.has_replayed = self.replays + 1, True
                return map_leaves(Tensor.clone, recording.replay(table, index))
            self._waste(f"{changed} keeps changing")
        if self._may_record() and self._recurs(repr(layout)):
            return self._record(layout, as_tree(batch))
        # The kernels' bits do not depend on the thread count, so those of the odd calls among them must not.
        return self._eagerly(batch, 1 if self._may_record() else self._threads())

    def report(self) -> dict[str, Any]:
        """The counts since the run began, and why any calls beside the first are eager."""
        why_not = self._why_not() or (not self._may_record() and self._cause)
        counts = {"calls": self.calls, "replays": self.replays, "recordings": self.recordings}
        return counts | ({"why_not": why_not} if why_not else {})

    def state_dict(self) -> dict[str, Any]:
        """The kernels round otherwise than torch does, so a resume must know which calls are replays."""
        values = self._saved_values | {repr(layout): it.values for layout, it in self._recordings.items()}
        counts = [self.calls, self.replays, self.recordings, self._wasted]
        known = {"seen": dict(self._seen), "recorded": list(self._recorded), "cause": self._cause}
        return {**known, "values": list(map(list, values.items())), "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recordings.clear()
        self._seen, self._recorded = Counter(state.get("seen", {})), list(state.get("recorded", ()))
        self._saved_values, self._cause = dict(state.get("values", ())), state.get("cause", "")
        self._not_yet_run = set(self._saved_values)
        self.calls, self.replays, self.recordings, self._wasted = state.get("counts", [0] * 4)

    def _eagerly(self, batch: Batch, threads: int) -> Any:
        with torch_threads(threads):
            return self._fn(as_tree(batch))

    def _may_record(self) -> bool:
        return self._wasted < _FREE_RECORDINGS + self.calls // _CALLS_FOR_ANOTHER

    def _recurs(self, name: str) -> bool:
        if name in self._recorded:
            return True
        self._seen[name] += 1
        if len(self._seen) > 64:
            self._seen = Counter(dict(self._seen.most_common(32)))
        return self._seen[name] > 1 and len(self._recorded) < MAX_LAYOUTS

    def _waste(self, cause: str, count: int = 1) -> None:
        self._recordings.clear()
        self._saved_values.clear()
        had_some_left, self._wasted, self._cause = self._wasted < _FREE_RECORDINGS, self._wasted + count, cause
        if self._what and had_some_left and self._wasted >= _FREE_RECORDINGS:
            logger.warning("%s runs eagerly, which is slower, because %s.", self._what, cause)

    def _record(self, layout: Any, batch: Tree) -> Any:
        """A layout's first recording gives the eager result. A later one gives a replay's, as if it had held."""
        is_first, saved = (name := repr(layout)) not in self._recorded, self._saved_values.pop(name, None)
        self._recorded += [name] * is_first
        may_fill_caches = name in self._not_yet_run
        self._not_yet_run.discard(name)
        recording = Recording(self._fn, batch, lambda: self._library, can_undo=not is_first, threads=self._threads)
        if saved and (changed := recording.differs_from(saved)):
            self._waste(f"{changed} keeps changing")
            if not self._may_record():
                return recording.first_result()
            saved = None
        self.recordings, self.replays = self.recordings + (not saved), self.replays + bool(saved)
        if cause := recording.obstacle or (not may_fill_caches and recording.effect):
            self._waste(cause, _COST_OF_A_FAILURE)
            return recording.first_result()
        if not is_first:
            recording.redo_as_replay()
        if recording.effect:
            self._saved_values[name] = recording.values
        else:
            self._recordings[layout] = recording
        return recording.first_result()

    @cached_property
    def _library(self) -> library.Library | None:
        try:
            return library.load()
        except library.Unavailable as reason:
            if self._is_main:
                logger.warning("%s is slower without its kernels: %s. Reinstall with gcc or clang.", self._what, reason)
            return None
