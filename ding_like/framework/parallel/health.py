"""Tells from the nodes' activity that one is frozen, or that the run has stalled."""

import logging
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ding_like.framework.activity import Activity, read_activity
from ding_like.framework.parallel.launch import NEVER_S
from ding_like.framework.parallel.line import BEATS_A_TIMEOUT
from ding_like.run.logs import clear_line

logger = logging.getLogger("ding_like")

_STALL_S = 10.0
_BUSY_SHARE = 0.25  # threads that only wait for the GIL use a few per cent


@dataclass
class _Patient:
    process: psutil.Process
    file: Path
    activity: Activity
    cpu_s: float = 0.0
    silent_s: float = 0.0
    still_s: float = 0.0


class Health:
    def __init__(self, heartbeat_timeout: float) -> None:
        self.period_s = min(heartbeat_timeout / BEATS_A_TIMEOUT, 1.0)
        self._timeout = heartbeat_timeout
        self._stall_s = min(heartbeat_timeout, _STALL_S) if heartbeat_timeout < NEVER_S else NEVER_S
        self._patients: dict[int, _Patient] = {}
        self._checked_at = time.monotonic()

    def watch(self, node: int, pid: int, activity_file: Path) -> None:
        with suppress(psutil.NoSuchProcess):
            self._patients[node] = _Patient(psutil.Process(pid), activity_file, Activity())

    def forget(self, node: int) -> None:
        self._patients.pop(node, None)

    def check(self, running: list[int]) -> int | None:
        """The node that is frozen, if one is. `running` are those whose `main` has not ended."""
        now = time.monotonic()
        if now - self._checked_at < self.period_s:
            return None
        # Time in which the launcher itself stood still, after Ctrl-Z say, is not held against the nodes.
        passed, self._checked_at = min(now - self._checked_at, 2 * self.period_s), now
        for node, patient in self._patients.items():
            activity, cpu_s, runnable = read_activity(patient.file), patient.cpu_s, False
            with suppress(psutil.Error):
                cpu_s = sum(patient.process.cpu_times()[:2])
                runnable = sys.platform == "linux" and patient.process.status() == psutil.STATUS_RUNNING
            # A long call that holds the GIL silences the heartbeat's thread, but it uses the processor, or wants to.
            computes = runnable or cpu_s - patient.cpu_s > _BUSY_SHARE * passed
            alive = computes or activity.beats != patient.activity.beats
            patient.silent_s = 0 if alive else patient.silent_s + passed
            patient.still_s = 0 if activity.moves != patient.activity.moves else patient.still_s + passed
            patient.activity, patient.cpu_s = activity, cpu_s
            if patient.silent_s >= self._timeout:
                return node
        self._report_stall({node: self._patients[node] for node in running if node in self._patients})
        return None

    def _report_stall(self, patients: dict[int, _Patient]) -> None:
        still = [patient for patient in patients.values() if patient.still_s >= self._stall_s]
        waits = [patient.activity.waiting for patient in still if patient.activity.waiting]
        # An evaluator waits long for its next ticket in any healthy run.
        if waits and (len(still) == len(patients) or not all(wait.endswith(": a ticket") for wait in waits)):
            lines = "".join(f"\n  node {node} {patient.activity}" for node, patient in patients.items())
            clear_line()
            logger.warning("A wait has lasted %g s. The run goes on, but may have stalled:%s", self._stall_s, lines)
            self._stall_s *= 3
