"""The signals that reach a launcher, as something that it can wait on beside its nodes."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import connection
from typing import Any

from ding_like.framework.interrupts import ECHO_S, handling_signals


def wait(watched: Sequence[Any], timeout: float) -> list[Any]:
    """Those of these bells, sockets, pipes and sentinels that are ready."""
    return connection.wait(watched, timeout)


class Bell:
    """Readable from `ring` until `hush`."""

    def __init__(self) -> None:
        self._ear, self._clapper = socket.socketpair()
        self._ear.setblocking(False)
        self._clapper.setblocking(False)
        self.fileno = self._ear.fileno

    def ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or nobody listens any more
            self._clapper.send(b".")

    def hush(self) -> None:
        with suppress(BlockingIOError):
            self._ear.recv(4096)

    def close(self) -> None:
        self._ear.close()
        self._clapper.close()


class Alarm(Bell):
    def __init__(self) -> None:
        super().__init__()
        self.signum: int | None = None
        self.at_once = False
        self.started = False
        """Until a `main` has begun there is nothing to save, so the first signal stops at once."""
        self._first_at: float | None = None

    @contextmanager
    def armed(self) -> Iterator[None]:
        try:
            with handling_signals(self._on_signal):
                yield
        finally:
            self.close()

    def note(self, signum: int) -> None:
        """A signal to another process. It never counts as a second one: a scheduler sends one to every process."""
        if self.signum is None:
            self.signum, self.at_once = signum, not self.started
        self.ring()

    def _on_signal(self, signum: int, frame: object) -> None:
        self._first_at = self._first_at or time.monotonic()
        self.note(signum)
        self.at_once |= time.monotonic() - self._first_at > ECHO_S
