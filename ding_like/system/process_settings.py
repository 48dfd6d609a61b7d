"""Process-wide settings that overlapping runs share: the first run applies them, and the last one undoes them."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_active: list["SharedState"] = []


class SharedState:
    def __init__(self, begin: Callable[[ExitStack], object]) -> None:
        """`begin` makes the changes, and pushes the callbacks that undo them onto the stack that it is given."""
        self._begin = begin
        self._undo, self._lock = ExitStack(), threading.RLock()
        self.users = 0
        self.lasts_until_exit = False
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_to_parent)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def acquire(self) -> None:
        with self._lock:
            if not self.users:
                with ExitStack() as undo:
                    self._begin(undo)
                    self._undo = undo.pop_all()
                _active.append(self)
            self.users += 1

    def release(self) -> None:
        with self._lock:
            if self.users == 1:
                self.end()
            self.users = max(self.users - 1, 0)

    def keep_until_exit(self) -> None:
        """Keep the changes until the process exits. `ditask` does this, since its process ends with its run."""
        self.lasts_until_exit = True
        self.acquire()

    def inherit(self) -> None:
        """Count the changes as already made. A node does this, since its launcher makes and undoes them."""
        self.users += 1

    def end(self) -> None:
        with self._lock:
            self.users = 0
            if self in _active:
                _active.remove(self)
                self._undo.close()

    def _leave_to_parent(self) -> None:
        self._lock = threading.RLock()
        if self in _active:
            _active.remove(self)
            self.inherit()


def end_all() -> None:
    """Undo all active changes. Call this when the process is about to end."""
    for state in _active[::-1]:
        state.end()


@atexit.register
def _at_exit() -> None:
    # End multiprocessing's pools first, or they would wait for a lock that a killed worker still holds.
    if _active and (util := sys.modules.get("multiprocessing.util")):
        util._run_finalizers(0)
    end_all()
