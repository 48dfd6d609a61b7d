"""Times the calls of envs that run in a node's own process, from what that process publishes."""

import signal

from ding_like.system.activity import Activity
from ding_like.system.clock import Stopwatch

MOST_RESTARTS = 3
"""How often a run starts again because an env has taken its process down."""
KILL_AFTER_S = 10.0
"""How long past its time-out an env may ignore the interrupt, before its process is killed."""
REMEDY = "The run goes on from its last checkpoint, with the envs in worker processes where that is possible"
_FAULTS = [getattr(signal, name, None) for name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")]


def is_envs_doing(exit_code: int, activity: Activity) -> bool:
    """Whether an env ended the process. A kill from outside does not count, wherever it lands."""
    return activity.env_limit_ms > 0 and (exit_code >= 0 or -exit_code in _FAULTS)


class EnvCallTimer:
    def __init__(self) -> None:
        self._calls, self._since = -1, Stopwatch()

    def overdue_s(self, activity: Activity) -> float:
        """How far the present call is past its time-out, as far as the looks so far tell. It is below 0 until then."""
        if activity.env_calls != self._calls or not activity.env_limit_ms:
            self._calls = activity.env_calls
            self._since.restart()
            return -1.0
        return self._since.elapsed_s - activity.env_limit_ms / 1000
