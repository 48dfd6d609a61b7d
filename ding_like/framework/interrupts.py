"""SIGINT and SIGTERM: the first stops a run where its state is whole, a second stops it at once."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ding_like.framework.finalizers import outlasting_finalizers
from ding_like.run.logs import clear_line

# `timeout` and `make` pass on a signal that the process group has had already.
ECHO_S = 0.2
STOPPING = "Stopping. Interrupt again to stop at once, without saving."


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int, orderly: bool = True) -> None:
        super().__init__(signum)
        self.signum = signum
        self.orderly = orderly
        """False if it may have cut an update in two, so that nothing may be saved."""


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Route SIGINT and SIGTERM to `handler`, except where they are ignored or this thread may not."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for signum in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                before[signum] = signal.signal(signum, handler)
    try:
        yield
    finally:
        for signum, previous in before.items():
            signal.signal(signum, previous)


_asked: list[int] = []


@outlasting_finalizers
def raise_interrupted(signum: int, frame: object) -> None:
    """For a process that is to end. It remembers, since an import may swallow the exception."""
    _asked.append(signum)
    raise Interrupted(signum)


def asked_to_stop() -> int | None:
    return _asked[0] if _asked else None


class Interrupts:
    """Holds a signal, or another thread's error, back until `check()`, except inside an `abandonable()` block."""

    def __init__(self, cause: Callable[[], BaseException | None] | None = None) -> None:
        """A node passes `cause`, which gives the error behind a signal, if any. Its launcher acts on a second one."""
        self.signum: int | None = None
        self._cause = cause
        self._error: BaseException | None = None
        self._first_at = 0.0
        self._open = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """After an orderly stop, the signal goes to whoever handled it before, as if it had only now arrived."""
        if signum := asked_to_stop():
            raise Interrupted(signum)
        try:
            with handling_signals(self._handle):
                yield
        except Interrupted:
            if self.signum is None:  # it happened on another node
                raise
        finally:
            signum, self.signum = self.signum, None
        if signum is not None:
            signal.raise_signal(signum)

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error

    def check(self) -> None:
        if self._error is not None:
            raise self._error
        if self.signum is not None:
            raise (self._cause and self._cause()) or Interrupted(self.signum)

    def abandonable(self) -> AbstractContextManager[None]:
        return self if threading.current_thread() is threading.main_thread() else nullcontext()

    def __enter__(self) -> None:
        self._open = True
        if self.signum is not None:
            self._handle(None, None)

    def __exit__(self, *_: object) -> None:
        self._open = False

    @outlasting_finalizers
    def _handle(self, signum: int | None, frame: object) -> None:
        if self.signum is None:
            self.signum, self._first_at = signum, time.monotonic()
            if self._cause is None:  # not through sys.stderr, whose lock the interrupted code may hold
                clear_line()
                os.write(2, f"{STOPPING}\n".encode())
        elif signum and self._cause is None and time.monotonic() - self._first_at > ECHO_S:
            raise Interrupted(signum, orderly=False)
        if self._open:
            self._open = False
            self.check()
