"""Turns a launcher's signals into a readable socket, so that it can wait for signals and nodes together."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import connection
from typing import Any

from ding_like.system.finalizers import outlasting_finalizers
from ding_like.system.interrupts import Interrupted
from ding_like.system.signals import SignalHistory, handling_signals


def wait(watched: Sequence[Any], timeout: float | None) -> list[Any]:
    """Wait until some of these wakeups, sockets, pipes or process sentinels are ready, and return those."""
    return connection.wait(watched, timeout)


class Wakeup:
    """Lets one thread wake another from `wait`. It is readable from a call of `set` until a call of `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fileno = self._reader.fileno

    def set(self) -> None:
        with suppress(OSError):  # the socket is already readable, or closed
            self._writer.send(b".")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class SignalWakeup(Wakeup):
    def __init__(self) -> None:
        super().__init__()
        self.signum: int | None = None
        self.at_once = False
        self.started = False
        """True once a `main` has begun. Before that there is nothing to save, so the first signal stops at once."""
        self._history = SignalHistory()
        self._open = False

    @contextmanager
    def armed(self) -> Iterator[None]:
        try:
            with handling_signals(self._on_signal):
                yield
        finally:
            self.close()

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Let a second signal abort this block, which may be stuck in a callback or on a console that nobody reads."""
        try:
            self._open = True
            yield
        except Interrupted:
            if not self.at_once:
                raise
        finally:
            self._open = False

    def note(self, signum: int) -> None:
        """Record a signal, perhaps another process's. It never counts as a second: schedulers signal all of them."""
        if self.signum is None:
            self.signum, self.at_once = signum, not self.started
        self.set()

    @outlasting_finalizers
    def _on_signal(self, signum: int, frame: object) -> None:
        self.note(signum)
        if self._history.is_second(signum):
            self.at_once = True
            if self._open:
                self._open = False
                raise Interrupted(signum, orderly=False)
