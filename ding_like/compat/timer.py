"""`StepTimer`, a wrapper that times each middleware."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from statistics import fmean
from time import perf_counter
from typing import Any

from ding_like.compat.checking import valid
from ding_like.compat.notices import say
from ding_like.config.schema import Count
from ding_like.framework.tags import Middleware


class StepTimer:
    """For `task.use_wrapper`: logs the time of each middleware's two halves, every `print_per_step` iterations."""

    def __init__(self, print_per_step: int = 1, smooth_window: int = 10) -> None:
        self._period = valid("print_per_step", print_per_step, Count)
        self._window = self._period * valid("smooth_window", smooth_window, Count)

    def __call__(self, fn: Middleware) -> Middleware:
        name, recent = getattr(fn, "__name__", type(fn).__name__), deque[float](maxlen=self._window)

        def timed(ctx: Any) -> Iterator[None]:
            began = perf_counter()
            if isinstance(rest := fn(ctx), Generator):
                for _ in rest:
                    spent = perf_counter() - began
                    try:
                        yield
                    except BaseException as error:
                        began = perf_counter() - spent
                        with suppress(StopIteration):  # it has caught the error
                            rest.throw(error)
                    else:
                        began = perf_counter() - spent
            recent.append(1e3 * (perf_counter() - began))
            if ctx.total_step % self._period == 0:
                say(f"{name} took {recent[-1]:.2f} ms, and {fmean(recent):.2f} ms on average")

        timed.__name__ = name
        return timed
