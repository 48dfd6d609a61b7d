"""Lets a run in one process outlive an env that crashes or freezes that process.

`ditask` forks before it imports torch. The child is the run, with the terminal and the standard streams, so a debugger
works in it as usual. The parent only waits, passes signals on, and forks again if an env was to blame for the end.
"""

import ctypes
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from ding_like.framework.parallel.launch.control_pipe import report_through
from ding_like.framework.parallel.launch.exit_reports import explain_death
from ding_like.framework.parallel.launch.folder_writer import hold_folder
from ding_like.run.options import RunOptions
from ding_like.system.activity import board
from ding_like.system.env_calls import KILL_AFTER_S, MOST_RESTARTS, REMEDY, EnvCallTimer, is_envs_doing
from ding_like.system.process_settings import end_all
from ding_like.system.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1
_LOOK_S = 0.25
_AWAITED = {*STOP_SIGNALS, signal.SIGCHLD, signal.SIGALRM}


def continue_in_child(options: RunOptions) -> str | None:
    """Return only in a child: None at first, and later a line that says what became of its forerunner."""
    parent, notice = os.getpid(), None
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no exit code to wait for
    for restarts in range(MOST_RESTARTS + 1):
        board.share_with_fork()
        ours, theirs = multiprocessing.Pipe(duplex=False)
        if not (pid := os.fork()):
            ours.close()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)
            report_through(theirs)
            signal.signal(signal.SIGCHLD, inherited or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return notice
        theirs.close()
        with ours:
            child = _Child(pid, ours)
            # A timer, since Python's `sigtimedwait` returns uninitialised memory after a pause that outlasts its limit.
            signal.setitimer(signal.ITIMER_REAL, _LOOK_S, _LOOK_S)
            code = child.wait()
            signal.setitimer(signal.ITIMER_REAL, 0)
        is_env = child.was_killed or is_envs_doing(code, board.activity)
        if not is_env or child.signals or not child.told.get("running", (True,))[0] or restarts == MOST_RESTARTS:
            if child.was_killed:
                with suppress(OSError):
                    os.write(2, b"ditask: the run was killed, since an env did not return from a call.\n")
            while _AWAITED & signal.sigpending():  # they came too late to change the outcome
                signal.sigwait(_AWAITED)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _end_as(1 if child.was_killed else code)
        how = "did not return from a call." if child.was_killed else explain_death(code, board.activity, "")
        notice = f"An env {how}\n{REMEDY} (retry {restarts + 1} of {MOST_RESTARTS})."
        options.isolate_envs, options.restarts = True, options.restarts + 1
        if "folder" in child.told:
            options.run_dir, options.resume = child.told["folder"], True
    raise AssertionError


class _Child:
    def __init__(self, pid: int, pipe: Connection) -> None:
        self._pid, self._pipe, self._timer = pid, pipe, EnvCallTimer()
        self.told: dict[str, Any] = {}
        self.signals, self.was_killed = 0, False

    def wait(self) -> int:
        while True:
            received = signal.sigwait(_AWAITED)
            self._hear()
            if (status := os.waitpid(self._pid, os.WNOHANG))[0]:
                self._hear()
                return os.waitstatus_to_exitcode(status[1])
            if received in STOP_SIGNALS and signal.getsignal(received) != signal.SIG_IGN:
                self.signals += 1
                # A signal to the whole group has reached the child too, and must not count there as a second one.
                if board.activity.signals < self.signals:
                    os.kill(self._pid, received)
            if (
                self._timer.overdue_s(board.activity) > KILL_AFTER_S
                and "stop" not in psutil.Process(self._pid).status()
            ):
                self.was_killed = True
                os.kill(self._pid, signal.SIGKILL)

    def _hear(self) -> None:
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                kind, value = self._pipe.recv()
                self.told[kind] = hold_folder(value) if kind == "folder" else value


def _end_as(code: int) -> NoReturn:
    if code < 0:
        end_all()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core is the one to keep
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def can_fork(options: RunOptions) -> bool:
    """False under an IDE's debugger, which may not follow a fork, and in a program that has called `ditask` itself."""
    is_fresh = "torch" not in sys.modules and "pydevd" not in sys.modules and sys.gettrace() is None
    return options.timeouts and is_fresh
