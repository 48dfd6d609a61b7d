"""Ends the programs that a single-process run has started, even if that process is killed.

In a user's process only the programs started by envs are ended. `ditask` ends all that its process has started.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from ding_like.system.orphan_cleanup import OrphanCleanup
from ding_like.system.process_marks import (
    Mark,
    find_marked,
    io_priority,
    kill_marked,
    new_mark,
    set_io_priority,
    set_mark,
    unused_io_priority,
)
from ding_like.system.process_settings import SharedState

P = ParamSpec("P")
T = TypeVar("T")

_of_envs: Mark | None = None
"""The mark that the envs' programs carry, or None if this process does not end them."""
_probe_left_programs = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.usual_priority, self.is_marked = io_priority(), False


_thread = _Thread()


def _watch(undo: ExitStack) -> None:
    global _of_envs
    mark, priority = new_mark(), unused_io_priority()
    of_envs = None if priority is None else mark._replace(priority=priority)
    if ended := mark if marking.lasts_until_exit else of_envs:
        undo.callback(OrphanCleanup(ended).dismiss)
        undo.callback(set_mark, set_mark(mark.run))
        undo.callback(kill_marked, ended)
        undo.callback(globals().update, _of_envs=None)
        _of_envs = of_envs


def _run(undo: ExitStack) -> None:
    global _probe_left_programs
    undo.enter_context(marking.held())
    if _probe_left_programs:
        _probe_left_programs = False
        marking.release()
    if marking.lasts_until_exit and _of_envs:  # otherwise Python's exit would wait for a forgotten `Process`
        undo.callback(kill_marked, _of_envs)


marking = SharedState(_watch)
ending_programs = SharedState(_run).held
"""A context manager for a run. When the last run in this process ends, the envs' programs are ended."""


@contextmanager
def watching_probe() -> Iterator[None]:
    """Track the programs that an env probe starts before a run. They may serve the run's envs, and end with those."""
    global _probe_left_programs
    with marking.held():
        try:
            yield
        finally:
            if marking.users == 1 and _of_envs and find_marked(_of_envs):
                _probe_left_programs = True
                marking.acquire()


def runs_env_code(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate `fn` so that the programs and threads that it starts are marked as belonging to the envs."""

    @wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        priority = _of_envs and _of_envs.priority
        if not priority or (usual := _thread.usual_priority) is None or _thread.is_marked:
            return fn(*args, **kwargs)
        try:
            _thread.is_marked = True
            set_io_priority(priority)
            return fn(*args, **kwargs)
        finally:
            set_io_priority(usual)
            _thread.is_marked = False

    return marked
