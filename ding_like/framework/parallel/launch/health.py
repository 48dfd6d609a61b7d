"""Detects from the nodes' activity files that a node is frozen, or that the run has stalled."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from ding_like.framework.parallel.launch.settings import HEARTBEAT_TIMEOUT_S, NEVER_S, beat_period
from ding_like.system.activity import Activity, read_activity
from ding_like.system.clock import Stopwatch
from ding_like.system.env_calls import KILL_AFTER_S, EnvCallTimer
from ding_like.system.terminal import clear_line

logger = logging.getLogger("ding_like")

_STALL_S = 10.0
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_BUSY_SHARE = 0.25  # threads that only wait for the GIL use a few per cent


class Vitals(NamedTuple):
    activity: Activity
    still_s: float
    """How long the node has made no progress."""
    idle_s: float
    """How long the node has used next to no CPU."""
    frozen: bool = False
    env_hangs: bool = False


@dataclass
class _Watched:
    process: psutil.Process
    file: Path
    activity: Activity
    cpu_s: float = 0.0
    silent_s: float = 0.0
    still_s: float = 0.0
    idle_s: float = 0.0
    env_call: EnvCallTimer = field(default_factory=EnvCallTimer)
    examined: Stopwatch = field(default_factory=Stopwatch)


class Health:
    """Monitors the nodes on this host."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self._timeout, self._period_s = heartbeat_timeout, beat_period(heartbeat_timeout)
        self._watched: dict[int, _Watched] = {}
        self._checked = Stopwatch()

    def watch(self, node: int, pid: int, activity_file: Path) -> None:
        with suppress(psutil.NoSuchProcess):
            self._watched[node] = _Watched(psutil.Process(pid), activity_file, Activity())

    def forget(self, node: int) -> None:
        self._watched.pop(node, None)

    def check(self) -> list[tuple[int, Vitals]]:
        """Return each node's vitals, or nothing if the last check was less than a heartbeat period ago."""
        if self._checked.elapsed_s < self._period_s:
            return []
        self._checked.restart()
        return [(node, self._examine(watched)) for node, watched in self._watched.items()]

    def _examine(self, watched: _Watched) -> Vitals:
        passed = watched.examined.elapsed_s
        watched.examined.restart()
        activity, cpu_s, status = read_activity(watched.file), watched.cpu_s, ""
        with suppress(psutil.Error):
            cpu_s = sum(watched.process.cpu_times()[:2])
            status = watched.process.status()
        runnable = sys.platform == "linux" and status == psutil.STATUS_RUNNING
        # A long call that holds the GIL stops the heartbeat, but the process then uses the CPU or is ready to.
        computes = runnable or cpu_s - watched.cpu_s > _BUSY_SHARE * passed
        alive = computes or activity.beats != watched.activity.beats
        watched.silent_s = 0 if alive else watched.silent_s + passed
        watched.still_s = 0 if activity.moves != watched.activity.moves else watched.still_s + passed
        watched.idle_s = 0 if computes else watched.idle_s + passed
        watched.activity, watched.cpu_s = activity, cpu_s
        frozen, is_stopped = watched.silent_s >= self._timeout, status in _STOPPED
        is_late = watched.env_call.overdue_s(activity) > KILL_AFTER_S or (frozen and activity.env_limit_ms > 0)
        return Vitals(activity, watched.still_s, watched.idle_s, frozen, is_late and not is_stopped)


class Stalls:
    """Warns of long waits, at growing intervals. A long computation has its own warning, which does not delay those."""

    def __init__(self, heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S) -> None:
        first_s = min(heartbeat_timeout, _STALL_S) if heartbeat_timeout < NEVER_S else NEVER_S
        self._stall_s = self._slow_s = first_s
        self._idle_s = first_s / 2

    @property
    def next_s(self) -> float:
        """The shortest wait that would be reported next."""
        return min(self._stall_s, self._slow_s)

    def report(self, running: Mapping[int, Vitals], stack: Callable[[], str] | None = None) -> None:
        """Warn if a wait or a call has lasted too long. A process that watches itself adds its own `stack`."""
        nodes = running.values()
        # An evaluator waits long for its next ticket in any healthy run.
        waits = [it for it in nodes if it.activity.waiting and not it.activity.waiting.endswith(": a ticket")]
        calls = [it for it in nodes if not it.activity.waiting and (it.activity.running or stack)]
        blocked = [*waits, *(it for it in calls if it.idle_s >= self._idle_s)]
        all_wait = any(it.activity.waiting for it in nodes) and all(it.still_s >= self._stall_s for it in nodes)
        if all_wait or any(it.still_s >= self._stall_s for it in blocked):
            _warn(f"A wait has lasted {self._stall_s:g} s. The run goes on, but may have stalled:", running, stack)
            self._stall_s *= 3
            self._slow_s = max(self._slow_s, self._stall_s)
        elif not blocked and any(it.still_s >= self._slow_s for it in calls):
            _warn(f"A call has lasted {self._slow_s:g} s, and is still computing:", running, stack)
            self._slow_s *= 3


def _warn(heading: str, running: Mapping[int, Vitals], stack: Callable[[], str] | None) -> None:
    lines = "".join(f"\n  node {node} {vitals.activity}" for node, vitals in running.items())
    clear_line()
    logger.warning("%s%s%s", heading, lines, stack() if stack else "")
