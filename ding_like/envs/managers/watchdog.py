"""Interrupts an env that passes its time-out in the node's own process, as a worker's parent would.

If that does not help, or the env crashes, the launcher sees from the same record that an env was to blame.
"""

import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack

from ding_like.envs.managers.protocol import Overdue, Phase, Timeouts
from ding_like.system.activity import board
from ding_like.system.env_calls import EnvCallTimer
from ding_like.system.process_settings import SharedState
from ding_like.system.threads import running_beside

Announce = Callable[[int, Phase], None]
"""A callback that is told which env is about to do what, so that the call can be timed."""
_LOOK_S, _LONGEST_S = 0.25, 1e9


def watched(timeouts: Timeouts, cleanup: ExitStack) -> Announce | None:
    """Watch the calls that the result announces, until `cleanup` is closed. Signals reach only the main thread."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return None
    cleanup.enter_context(_watchdog.held())
    cleanup.callback(board.call_env, 0)
    limits = [0 if phase is Phase.IDLE else int(1000 * min(timeouts.of(phase), _LONGEST_S)) for phase in Phase]
    return lambda env, phase: board.call_env(limits[phase])


def _start(undo: ExitStack) -> None:
    overdue = [-1]

    def interrupt(signum: int, frame: object) -> None:
        if board.activity.env_calls == overdue[0]:
            raise Overdue

    def watch(ended: threading.Event) -> None:
        timer, main = EnvCallTimer(), threading.main_thread().ident or 0
        while not ended.wait(_LOOK_S):
            if timer.overdue_s(activity := board.activity) >= 0 and activity.env_calls != overdue[0]:
                if _is_debugged(main):
                    board.call_env(activity.env_limit_ms)
                else:
                    overdue[0] = activity.env_calls
                    signal.pthread_kill(main, signal.SIGURG)

    undo.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, interrupt) or signal.SIG_DFL)
    undo.enter_context(running_beside("env-watchdog", watch))


_watchdog = SharedState(_start)


def _is_debugged(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(
        str(frame.f_globals.get("__name__")).startswith(("bdb", "pdb", "pydevd", "_pydevd")) for frame, _ in frames
    )
