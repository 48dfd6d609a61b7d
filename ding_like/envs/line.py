"""One end of the socket between an env worker and its parent."""

import os
import select
import time
from multiprocessing.connection import Connection

SPIN_S = 200e-6
"""How long to look for a message before sleeping. Waking an idle core takes longer than a cheap env's step."""
_MOST_SKIPS = 64


class Line(Connection):
    def __init__(self, file: int) -> None:
        super().__init__(file)
        self._poller = select.poll()
        self._poller.register(file, select.POLLIN)
        self._skips = self._penalty = 0

    def wait(self, seconds: float | None) -> bool:
        """Whether a message has come, or the other end has closed."""
        return self._spin() or bool(self._poller.poll(None if seconds is None else 1000 * seconds))

    def _spin(self) -> bool:
        """Each spin in vain doubles the number of waits that go without one, so a slow peer costs no processor time."""
        if self._skips:
            self._skips -= 1
            return False
        poll, until = self._poller.poll, time.perf_counter() + SPIN_S
        while not poll(0):
            if time.perf_counter() > until:
                self._skips, self._penalty = self._penalty, min(2 * self._penalty + 1, _MOST_SKIPS)
                return False
            os.sched_yield()
        self._penalty = 0
        return True
