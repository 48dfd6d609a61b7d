"""Handles stop signals: the first ends a run at a point where its state is consistent, and a second ends it at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from ding_like.system.activity import board
from ding_like.system.finalizers import outlasting_finalizers
from ding_like.system.process_settings import end_all
from ding_like.system.signals import REPEATING, SignalHistory, handling_signals
from ding_like.system.terminal import clear_line

STOPPING = "Stopping. Interrupt again to stop at once, without saving."


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int, orderly: bool = True) -> None:
        super().__init__(signum)
        self.signum = signum
        self.orderly = orderly
        """False if the signal may have come in the middle of an update, in which case nothing may be saved."""


def signal_again(signum: int) -> None:
    """After an orderly stop, pass the signal to its previous handler. The default handler ends this process."""
    if signal.getsignal(signum) == signal.SIG_DFL:
        end_all()
    signal.raise_signal(signum)


_asked: list[int] = []


@outlasting_finalizers
def raise_interrupted(signum: int, frame: object) -> None:
    """A signal handler that raises `Interrupted`. It also records the signal, since an import may swallow the error."""
    board.count_signal()
    if not _asked or signum not in REPEATING:
        _asked.append(signum)
        raise Interrupted(signum)


def asked_to_stop() -> int | None:
    return _asked[0] if _asked else None


class Interrupts:
    """Defers a signal, or another thread's error, until `check()`. An `abandonable()` block is interrupted at once."""

    def __init__(self, cause: Callable[[], BaseException | None] | None = None) -> None:
        """A node passes `cause`, which returns any error behind a signal. Its launcher handles second signals."""
        self.signum: int | None = None
        self._cause = cause
        self._error: BaseException | None = None
        self._history = SignalHistory()
        self._open = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Defer stop signals during the block. After an orderly stop, the signal goes to its previous handler."""
        if signum := asked_to_stop():
            raise Interrupted(signum)
        try:
            with handling_signals(self._handle):
                yield
        except Interrupted:
            if self.signum is None:  # another node was interrupted
                raise
        finally:
            signum, self.signum, self._history = self.signum, None, SignalHistory()
        if signum is not None:
            signal_again(signum)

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
        if signum is not None:
            board.count_signal()
        is_second = signum is not None and self._history.is_second(signum)
        if self.signum is None:
            self.signum = signum
            if self._cause is None:  # not through sys.stderr, whose lock the interrupted code may hold
                clear_line()
                with suppress(OSError):
                    os.write(2, f"{STOPPING}\n".encode())
        elif signum and is_second and self._cause is None:
            raise Interrupted(signum, orderly=False)
        if self._open:
            self._open = False
            self.check()
