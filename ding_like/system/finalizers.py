"""Keeps a signal handler's exception from being lost inside a finalizer, where Python would print it and carry on."""

import _thread
import signal
import sys
import time
from collections.abc import Callable
from functools import partial, wraps
from traceback import walk_stack
from typing import ParamSpec

P = ParamSpec("P")
_MARK = "_raised_by_signal"
_NUDGE_S = 0.05
_dropped: list[BaseException] = []
_nudging = _thread.allocate_lock()


def outlasting_finalizers(handler: Callable[P, None]) -> Callable[P, None]:
    """Wrap `handler` so that an exception which a finalizer drops is raised again, by a new signal, as the finalizer
    ends.

    The exception therefore lands only where any signal may, and never between a `with` block and the release of its
    lock. It also cuts short later finalizers in the same statement, since any of them might block.
    """

    @wraps(handler)
    def handle(*args: P.args, **kwargs: P.kwargs) -> None:
        if _dropped:
            if any(frame.f_code is _Hook.__call__.__code__ for frame, _ in walk_stack(sys._getframe())):
                return
            raise _dropped.pop().with_traceback(None)
        try:
            handler(*args, **kwargs)
        except BaseException as error:
            vars(error)[_MARK] = args[-2]  # a handler's last arguments are the signal and the frame
            if not isinstance(sys.unraisablehook, _Hook):
                sys.unraisablehook = _Hook(sys.unraisablehook)
            raise

    return handle


class _OnRelease(partial[None]):
    """Calls its function when it is freed. No Python frame runs, in which the signal would be dropped once more."""

    __del__ = partial.__call__


class _Hook:
    def __init__(self, previous: Callable[["sys.UnraisableHookArgs"], object]) -> None:
        self._previous = previous

    def __call__(self, dropped: "sys.UnraisableHookArgs") -> _OnRelease | None:
        """Keep a signal's dropped exception. Python frees the returned object at once, which repeats the signal."""
        if (error := dropped.exc_value) is not None and vars(error).get(_MARK):
            _dropped[:] = [error]
            _start_nudging()
        else:
            self._previous(dropped)
        return _OnRelease(_thread.interrupt_main, vars(_dropped[0])[_MARK]) if _dropped else None


def _start_nudging() -> None:
    """Send SIGURG to this thread until the dropped exception has been raised.

    The thread may block before it checks for signals, and then only a real signal wakes it. SIGURG is used because a
    stop signal could count as a second interrupt.
    """
    if sys.platform != "win32" and _nudging.acquire(blocking=False):
        if signal.getsignal(signal.SIGURG) in (signal.SIG_DFL, signal.SIG_IGN):
            signal.signal(signal.SIGURG, lambda *_: None)
        _thread.start_new_thread(_nudge, (_thread.get_ident(),))  # `threading` would take locks


def _nudge(thread: int) -> None:
    time.sleep(_NUDGE_S)
    while _dropped:
        signal.pthread_kill(thread, signal.SIGURG)
        time.sleep(_NUDGE_S)
    _nudging.release()
