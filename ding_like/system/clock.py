"""The clock for all time-outs. It stops while this process is paused, as by Ctrl-Z or `scontrol suspend`.

No system clock does that, and a frozen container gets no signal. So a thread reads the system's clock ten times a
second, and treats a longer gap between two readings as a pause. The thread runs only while a `Stopwatch` exists.
"""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_TICK_S = 0.1
_LONGEST_GAP_S = 2 * _TICK_S
"""The most that one pause adds to the clock."""
_LONGEST_WAIT_S = 3600.0
"""A cap on each wait, because system calls refuse a huge time-out."""

T = TypeVar("T")


class _Clock:
    def __init__(self, system: Callable[[], float] = time.monotonic) -> None:
        self._system, self._now = system, 0.0
        self._read_at = self._resumed_at = system()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self.forget_thread()

    def forget_thread(self) -> None:
        self._lock, self._is_ticking = threading.RLock(), False

    def read(self, moment: float | None = None) -> float:
        """Return the clock's value now, or at an earlier `time.monotonic()`, but not from before the last pause."""
        with self._lock:
            real = self._system()
            if (gap := real - self._read_at) > _LONGEST_GAP_S:
                gap, self._resumed_at = _LONGEST_GAP_S, real
            self._now, self._read_at = self._now + gap, real
            return self._now if moment is None else self._now - (real - max(moment, self._resumed_at))

    def run_for(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            if not self._is_ticking:
                # Python 3.12 cannot start a thread at exit. Without the thread, deadlines still pass, but late.
                with suppress(RuntimeError):
                    threading.Thread(target=self._tick, name="ding_like-clock", daemon=True).start()
                    self._is_ticking = True

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_S)
            with self._lock:
                self.read()
                if not self._users:
                    self._is_ticking = False
                    return


_clock = _Clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clock.forget_thread)


class Stopwatch:
    def __init__(self, since: float | None = None) -> None:
        """Start now, or at `since`, which is a `time.monotonic()` of any process on this host."""
        _clock.run_for(self)
        self._began = _clock.read(since)

    @property
    def elapsed_s(self) -> float:
        return _clock.read() - self._began

    def restart(self) -> None:
        self._began = _clock.read()


class Deadline(Stopwatch):
    """A time limit that does not count pauses.

    A system call's own time-out does count them, so wait through `wait` or `get`, or check `passed` afterwards.
    """

    def __init__(self, seconds: float, since: float | None = None) -> None:
        super().__init__(since)
        self.seconds = seconds

    @property
    def left_s(self) -> float:
        """The time-out for the next wait."""
        return min(max(self.seconds - self.elapsed_s, 0.0), _LONGEST_WAIT_S)

    @property
    def passed(self) -> bool:
        return self.elapsed_s >= self.seconds

    def wait(self, attempt: Callable[[float], T]) -> T:
        """Call `attempt(timeout)` until its result is true, or the deadline has passed. Returns the last result."""
        while not (result := attempt(self.left_s)) and not self.passed:
            pass
        return result

    def get(self, attempt: Callable[[float], T]) -> T:
        """Like `wait`, but retry while `attempt` raises `queue.Empty` or `TimeoutError`. The last error is raised."""
        while True:
            try:
                return attempt(self.left_s)
            except (queue.Empty, TimeoutError) as error:
                if self.passed or getattr(error, "errno", None):  # with an errno, the kernel has ended a connection
                    raise

    def join(self, thread: threading.Thread) -> None:
        while thread.is_alive() and not self.passed:
            thread.join(self.left_s)
