"""Defines which signals stop a run, and which of them stop it at once."""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Handler = Callable[[int, Any], None]

# Signals this close together count as one: `timeout` and `make` pass on a signal that the process group already got.
ECHO_S = 0.2


def _named(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_WARNINGS = _named("SIGUSR1", "SIGUSR2", "SIGXCPU")
"""Schedulers send these before a time limit. If the program has its own handler for one, that handler stays."""
REPEATING = [*_named("SIGHUP"), *_WARNINGS]
"""These may repeat without anyone asking for an immediate stop."""
STOP_SIGNALS = [*_named("SIGINT", "SIGTERM"), *REPEATING]

_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""Returns a signal's C handler. Unlike `signal.getsignal`, it sees those of `faulthandler.register` and C libraries."""
_ours: dict[int, tuple[Any, int | None]] = {}


def take_signals(handler: Handler) -> dict[int, Any]:
    """Route the stop signals to `handler`, except those that are ignored or in other use. Returns the old handlers."""
    before = {}
    for signum in STOP_SIGNALS:
        current = signal.getsignal(signum), _c_handler(signum)
        is_free = signum not in _WARNINGS or current[1] is None or current == _ours.get(signum)
        if is_free and current[0] not in (signal.SIG_IGN, None):
            before[signum] = signal.signal(signum, handler)
            _ours[signum] = handler, _c_handler(signum)
    return before


@contextmanager
def handling_signals(handler: Handler) -> Iterator[None]:
    """`take_signals` for one block. It does nothing off the main thread, where Python allows no handlers."""
    outer = dict(_ours)
    before = take_signals(handler) if threading.current_thread() is threading.main_thread() else {}
    try:
        yield
    finally:
        for signum, previous in before.items():
            signal.signal(signum, previous)
            _ours[signum] = outer.get(signum, (None, None))


class SignalHistory:
    """Distinguishes a demand to stop at once from signals that merely arrive together.

    A closed terminal sends SIGHUP twice, SIGXCPU comes every second, and SIGTERM may follow a scheduler's warning. None
    of those may cut a save short.
    """

    def __init__(self) -> None:
        self._first_at: dict[int, float] = {}

    def is_second(self, signum: int) -> bool:
        now = time.monotonic()
        self._first_at.setdefault(signum, now)
        earlier: dict[int, list[int]] = {signal.SIGINT: STOP_SIGNALS, signal.SIGTERM: [signal.SIGINT, signal.SIGTERM]}
        return any(now - self._first_at.get(first, now) > ECHO_S for first in earlier.get(signum, []))
