"""Marks processes in a way that the programs they start inherit, so that a run can find all of them again.

A run's mark is a random value of RLIMIT_LOCKS, which Linux does not enforce. Unlike an environment variable, a process
group or a parent, it survives `env={}`, `setsid` and a double fork. Other systems use an environment variable.

In a user's process only the envs' programs belong to the run, but a limit applies to all threads. So env code also runs
under its own I/O priority, one step from the default. That priority is per thread, and programs inherit it too.
"""

import ctypes
import os
import platform
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from ding_like.system.activity import GRACE_S
from ding_like.system.signals import STOP_SIGNALS

_VARIABLE = "DITASK_LAUNCH"
_RLIMIT_LOCKS = 10
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273}.get(platform.machine())
"""The number of the ioprio_set system call. psutil's wrapper reads /proc at each call, too slow for each rollout."""
_CLASS_SHIFT, _BEST_EFFORT, _ONE_THREAD = 13, 2, 1

if sys.platform == "linux":
    import resource

    _USES_LIMIT = resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
    _syscall = ctypes.PyDLL(None).syscall
else:
    _USES_LIMIT = False


class Mark(NamedTuple):
    run: int
    priority: int | None = None
    """If set, only processes with this I/O priority count."""


def new_mark() -> Mark:
    return Mark(2**61 + secrets.randbits(61))


def set_mark(run: int | None, pid: int = 0) -> int | None:
    """Mark a process, by default this one. None removes the mark. Returns the mark that it had."""
    if _USES_LIMIT:
        with suppress(OSError):
            before = resource.prlimit(pid, _RLIMIT_LOCKS, (run or resource.RLIM_INFINITY, resource.RLIM_INFINITY))[0]
            return None if before == resource.RLIM_INFINITY else before
    elif not pid:
        text = os.environ.pop(_VARIABLE, None)
        os.environ.update({_VARIABLE: str(run)} if run else {})
        return int(text) if text else None
    return None


def io_priority(pid: int = 0) -> int | None:
    """Return the I/O priority of a process, by default of this thread, or None if the system does not tell."""
    if not (_USES_LIMIT and _IOPRIO_SET) or (value := _syscall(_IOPRIO_SET + 1, _ONE_THREAD, pid)) < 0:
        return None
    return int(value) if value >> _CLASS_SHIFT else 0


def set_io_priority(value: int) -> None:
    _syscall(_IOPRIO_SET, _ONE_THREAD, 0, value)


def unused_io_priority() -> int | None:
    if (usual := io_priority()) is None:
        return None
    lower = _BEST_EFFORT << _CLASS_SHIFT | 5
    return lower + (usual == lower)


def start_helper(arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a small Python process that must outlive the run. It has no mark, and no stop signal reaches it."""
    command = [sys.executable, "-P", "-S", *arguments]
    if sys.platform == "win32":
        return subprocess.Popen(command, **options)
    environ = {name: value for name, value in os.environ.items() if name != _VARIABLE}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        helper = subprocess.Popen(command, env=environ, start_new_session=True, **options)
        set_mark(None, helper.pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return helper


def find_marked(mark: Mark) -> list[psutil.Process]:
    """Return the other live processes with this mark, except resource trackers, which free shared memory and exit."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if pid != os.getpid() and _has_mark(pid, mark):
                process = psutil.Process(pid)
                if _lives(process) and "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    found.append(process)
    return found


def kill_marked(mark: Mark) -> None:
    """Kill the marked processes, and repeat until none is left, since one may start another meanwhile."""
    deadline, killed = time.monotonic() + GRACE_S, set[psutil.Process]()
    while (living := {*find_marked(mark), *filter(_lives, killed)}) and time.monotonic() < deadline:
        for process in living - killed:
            with suppress(psutil.Error):
                process.kill()
                killed.add(process)
        time.sleep(0.002)  # poll, since only a parent can wait for a process
    if killed and (multiprocessing := sys.modules.get("multiprocessing")):
        multiprocessing.active_children()  # multiprocessing must reap its own children, or it thinks they are alive
    for process in killed:
        with suppress(psutil.Error):
            process.wait(0)


def _has_mark(pid: int, mark: Mark) -> bool:
    if not _USES_LIMIT:
        return psutil.Process(pid).environ().get(_VARIABLE) == str(mark.run)
    return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark.run and mark.priority in (None, io_priority(pid))


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
