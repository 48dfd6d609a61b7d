"""Does each job in a fresh process, which is forked from a server that has imported torch."""

import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ding_like.entry.stock import PRELOAD
from ding_like.errors import NodeError, RunError
from ding_like.framework.parallel.launch.exit_reports import Failure, explain_death
from ding_like.framework.parallel.launch.processes import SERVER_DIED, Starter
from ding_like.system.activity import CLOSING_GRACE_S, Activity
from ding_like.system.clock import Deadline
from ding_like.system.console import console
from ding_like.system.interrupts import Interrupted, raise_interrupted
from ding_like.system.process_settings import end_all
from ding_like.system.signals import STOP_SIGNALS, handling_signals

_POLL_S = 0.25
_STOP = getattr(signal, "SIGUSR1", signal.SIGTERM)
"""Ctrl-C reaches the job itself too, and a SIGTERM after that would mean to stop without saving."""


class Order(NamedTuple):
    job: bytes | None = None
    """A pickled function to start. It gets a function that sends a report and returns the answer."""
    answer: bool | None = None
    stop: bool = False


class Message(NamedTuple):
    kind: str
    """One of "nothing" and "report", or at the job's end "returned", "failed", "interrupted" or "lost"."""
    value: Any = None


class Workers(Protocol):
    """Each of `count` workers does one job at a time, on `cores` cores."""

    count: int
    cores: int

    def send(self, worker: int, order: Order) -> Future[Message]: ...


class Host:
    """The jobs' processes on one machine."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._starter = Starter([*PRELOAD, __name__, f"{__package__}.program"], False, cleanup)
        self._processes: dict[int, _Process] = {}
        cleanup.callback(self.kill)

    def handle(self, worker: int, order: Order) -> Message:
        """Obey the order, and wait a moment for the job's next message."""
        if order.job is not None:
            self._processes[worker] = _Process(self._starter, order.job, self._starter.folder / f"{worker}.crash")
        if worker not in self._processes:
            return Message("nothing")
        message = self._processes[worker].handle(order)
        if message.kind not in ("nothing", "report"):
            del self._processes[worker]
        return message

    def kill(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
        self._starter.stop_server()


class LocalWorkers:
    def __init__(self, count: int, cores: int, cleanup: ExitStack) -> None:
        self.count, self.cores = count, cores
        self._host = Host(cleanup)
        self._threads = cleanup.enter_context(ThreadPoolExecutor(count, "ding_like-sweep"))
        cleanup.callback(self._host.kill)  # first, or the threads might wait for the jobs

    def send(self, worker: int, order: Order) -> Future[Message]:
        return self._threads.submit(self._host.handle, worker, order)


class _Process:
    def __init__(self, starter: Starter, job: bytes, crash_file: Path) -> None:
        (self._pipe, theirs), self._crash_file = Pipe(), crash_file
        crash_file.write_text("")
        with theirs:
            try:
                self._process = starter.start_plain(_do_job, job, theirs, crash_file)
            except (EOFError, ConnectionError):
                raise RunError(f"a run did not start: {SERVER_DIED}") from None
        starter.orphan_cleanup.watch_process(self._process.pid)
        self._outcome: Message | None = None
        self._must_end_by: Deadline | None = None

    def handle(self, order: Order) -> Message:
        with suppress(OSError):  # the process has died, which its sentinel shows
            if order.answer is not None:
                self._pipe.send(order.answer)
            if order.stop and self._must_end_by is None and self._process.is_alive():
                self._must_end_by = Deadline(CLOSING_GRACE_S)
                os.kill(self._process.pid, _STOP)
        if self._must_end_by is not None and self._must_end_by.passed:
            self.kill()
        wait([self._process.sentinel] + [self._pipe] * (not self._pipe.closed), _POLL_S)
        is_alive = self._process.is_alive()  # before the pipe is read, so that its last words are not missed
        while message := self._receive():
            if message.kind != "report":
                self._outcome, self._must_end_by = message, self._must_end_by or Deadline(CLOSING_GRACE_S)
            elif is_alive:
                return message
        if is_alive:
            return Message("nothing")
        self._pipe.close()
        return self._outcome or self._death()

    def kill(self) -> None:
        self._process.kill()

    def _receive(self) -> Message | None:
        try:
            return self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            self._pipe.close()
            return None

    def _death(self) -> Message:
        how = explain_death(self._process.exitcode, Activity(), self._crash_file.read_text(errors="replace"))
        return Message("failed", Failure(NodeError, how))


def _do_job(job: bytes, pipe: Connection, crash_file: Path) -> None:
    def ask(report: object) -> Any:
        pipe.send(Message("report", report))
        return pipe.recv()

    try:
        with _as_a_job(crash_file):
            outcome = Message("returned", pickle.loads(job)(ask))
    except Interrupted:
        outcome = Message("interrupted")
    except BaseException as error:
        outcome = Message("failed", Failure.of(error))
    with suppress(OSError):
        pipe.send(outcome)
    end_all()
    os._exit(0)  # or a thread that the user's code has left would keep the worker busy


@contextmanager
def _as_a_job(crash_file: Path) -> Iterator[None]:
    """The console is the sweep's, for its progress bar. What a run prints goes to its log."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    console.inherit()
    faulthandler.enable(os.open(crash_file, os.O_WRONLY), all_threads=True)
    np.random.seed()  # or all children of the server would draw the same numbers
    with handling_signals(raise_interrupted):
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
