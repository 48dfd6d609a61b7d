"""The inside of an env worker process. It answers each request with one reply, and imports no torch."""

import faulthandler
import fcntl
import mmap
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import resource_tracker, util
from types import SimpleNamespace
from typing import Any

import cloudpickle

from ding_like.envs.buffers import Buffers
from ding_like.envs.managers.in_process import InProcessManager
from ding_like.envs.managers.protocol import ENV_FAILURES, Fault, Job, Overdue, Phase, Timeouts
from ding_like.envs.scores import Episode
from ding_like.errors import DingLikeError, PayloadError, RunError
from ding_like.system.console import fill_closed_streams
from ding_like.system.message_pipe import MessagePipe
from ding_like.system.signals import STOP_SIGNALS

INTERRUPT = signal.SIGUSR2
STEP = NOTHING = b""
"""The commonest request and reply, which are not worth a pickle."""
ENV, PHASE, BEGAN, CANCELLED = range(4)
"""Indices of the status floats at the start of a shared file.

To cancel a call, the parent writes its start time to CANCELLED.
"""
STATUS_BYTES = 32
EVERY_CALL = -1.0


class Abandoned(BaseException):
    """The parent no longer wants the reply."""


class Host:
    """The worker's state. Each request is a function that gets this object as its first argument."""

    def __init__(self, status_file: int) -> None:
        self._status: Any = memoryview(mmap.mmap(status_file, STATUS_BYTES)).cast("d")
        self.group: InProcessManager | None = None
        signal.signal(INTERRUPT, self._on_interrupt)
        # Stack dumps follow the status in the file. Even a call that never returns to Python leaves a dump.
        faulthandler.enable(status_file, all_threads=False)
        faulthandler.register(INTERRUPT, status_file, all_threads=False, chain=True)
        signal.siginterrupt(INTERRUPT, True)

    def announce(self, env: int, phase: Phase) -> None:
        status = self._status
        status[BEGAN], status[ENV], status[PHASE] = time.monotonic(), env, phase

    def open(self, job: Job, memory: int, count: int, rows: slice) -> None:
        self.group = InProcessManager(job, Buffers(job.spaces, count, mmap.mmap(memory, 0), rows), self.announce)

    def ask(self, method: str, *args: Any) -> Any:
        return None if self.group is None else getattr(self.group, method)(*args)

    def answer(self, compute: Callable[..., Any], *args: Any) -> bytes:
        try:
            try:
                result = compute(self, *args)
            finally:
                self.announce(-1, Phase.IDLE)
            if compute is Host.step:
                return pickle.dumps(result) if result else NOTHING
        except Abandoned:
            return NOTHING
        except DingLikeError as error:
            result = error
        except ENV_FAILURES as error:
            result = RunError(f"an env worker failed:\n{Fault.of(-1, Phase.CALL, error, Timeouts(0, 0, 0)).trace}")
        try:
            return bytes(cloudpickle.dumps(result))
        except Exception as error:
            return pickle.dumps(PayloadError(f"what an env returned cannot leave its process: {error}"))

    def step(self) -> list[Any]:
        """Episodes go as plain tuples: a pickle that names a class costs as much as a CartPole's step."""
        assert self.group is not None
        events = self.group.step()
        return [event[:] if type(event) is Episode else event for event in events] if events else events

    def obey(self, request: bytes) -> Any:
        fn, args = pickle.loads(request)
        return fn(self, *args)

    def _on_interrupt(self, signum: int, frame: object) -> None:
        status = self._status
        if status[PHASE] != Phase.IDLE and status[CANCELLED] in (status[BEGAN], EVERY_CALL):
            raise Abandoned if status[CANCELLED] == EVERY_CALL else Overdue


def serve(files: list[int], first: Callable[[Host], Any] | None = None) -> None:
    """Answer requests until the parent closes the pipe. In a forked worker, `first` replaces the first request."""
    requests, replies, lifeline, status_file = files
    for signum in STOP_SIGNALS:  # in a fork, the node's handlers would act on the node's run
        if signum != signal.SIGINT and callable(signal.getsignal(signum)):
            signal.signal(signum, signal.SIG_DFL)
    _keep_tracker_apart()
    # When the parent dies the kernel sends SIGIO, which ends this process and its children wherever they are stuck.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it prints from a background group
    connection, host = MessagePipe(requests, replies), Host(status_file)
    # An env's child process must not hold the pipes open, or the parent would not notice this process's death.
    os.register_at_fork(after_in_child=connection.close)
    with suppress(EOFError, ConnectionError):
        if first is not None:
            connection.send(host.answer(first))
        while connection.wait(None):
            request = connection.receive()
            connection.send(host.answer(Host.step) if request == STEP else host.answer(Host.obey, request))


def _keep_tracker_apart() -> None:
    """If an env makes shared memory, the tracker that frees it must not be killed with this process's group."""
    trackers = []

    def spawn(python: Any, command: list[Any], files: list[int]) -> int:
        trackers.append(subprocess.Popen(command, executable=python, pass_fds=files, process_group=0))
        return trackers[-1].pid

    vars(resource_tracker)["util"] = SimpleNamespace(**vars(util) | {"spawnv_passfds": spawn})


def main() -> None:
    with ExitStack() as undo:
        fill_closed_streams(undo)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        serve(list(map(int, sys.argv[2:6])))
