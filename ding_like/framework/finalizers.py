"""A signal handler may run inside a finalizer, where Python prints its exception and carries on."""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import ParamSpec

P = ParamSpec("P")
_MARK = "_raised_by_a_signal"


def outlasting_finalizers(handler: Callable[P, None]) -> Callable[P, None]:
    """If a finalizer drops what `handler` raises, it is raised again at the thread's next call or return."""

    @wraps(handler)
    def handle(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            handler(*args, **kwargs)
        except BaseException as error:
            vars(error)[_MARK] = True
            if not isinstance(sys.unraisablehook, _Hook):
                sys.unraisablehook = _Hook(sys.unraisablehook)
            raise

    return handle


class _Hook:
    def __init__(self, previous: Callable[["sys.UnraisableHookArgs"], object]) -> None:
        self._previous = previous

    def __call__(self, dropped: "sys.UnraisableHookArgs") -> None:
        if (error := dropped.exc_value) is None or _MARK not in vars(error):
            self._previous(dropped)
            return

        def raise_again(frame: FrameType, event: str, argument: object) -> None:
            if frame.f_code is not _Hook.__call__.__code__:
                raise error

        # Another signal would be handled in here, and dropped too. Python removes a profiler once it has raised.
        sys.setprofile(raise_again)
