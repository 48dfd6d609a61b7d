"""Deals jobs out to the workers as they become free."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ding_like.entry.sweep.program import Ask, Report
from ding_like.entry.sweep.workers import Message, Order, Workers
from ding_like.errors import NodeError, RunError
from ding_like.framework.parallel.launch.exit_reports import Failure
from ding_like.framework.parallel.launch.settings import START_TIMEOUT_S
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.system.clock import Deadline
from ding_like.system.interrupts import Interrupts

_LOOK_S = 0.25
_MOST_LOSSES = 3


class Job:
    def __init__(self, fn: Callable[[Ask], Any]) -> None:
        self.fn, self.outcome = fn, Message("nothing")

    def begin(self) -> None:
        pass

    def hear(self, report: Report) -> bool:
        """Return True to prune the run."""
        return False

    def end(self, outcome: Message) -> None:
        self.outcome = outcome

    @property
    def has_returned(self) -> bool:
        return self.outcome.kind == "returned"

    def result(self) -> Any:
        if not self.has_returned:
            failure: Failure = self.outcome.value
            raise failure.kind(failure.message)
        return self.outcome.value


class Scheduler:
    def __init__(self, workers: Workers, interrupts: Interrupts) -> None:
        self._workers, self._interrupts = workers, interrupts
        self._calls: dict[Future[Message], int] = {}
        self._idle: list[int] = []
        self._busy: dict[int, Job] = {}
        self._again: deque[Job] = deque()
        self._losses: Counter[Job] = Counter()
        for worker in range(workers.count):  # a worker counts once it has answered, since Ray may have no room for it
            self._send(worker, Order())

    def run(self, jobs: Iterable[Job]) -> None:
        """Do all the jobs, taking each when a worker is free. After a signal, let the running ones save, and raise."""
        waiting, patience = iter(jobs), Deadline(START_TIMEOUT_S)
        while True:
            while self._idle and not self._is_stopping:
                if (job := self._again.popleft() if self._again else next(waiting, None)) is None:
                    break
                self._start(job)
            if self._busy:
                patience.restart()
            elif self._idle or self._is_stopping:
                self._interrupts.check()
                return
            elif patience.passed:
                raise RunError(f"no host has had room for a run in {patience.seconds:g} s. Ask for fewer resources.")
            for call in wait(self._calls, _LOOK_S, FIRST_COMPLETED).done:
                self._take(self._calls.pop(call), call.result())

    @property
    def _is_stopping(self) -> bool:
        return self._interrupts.signum is not None

    def _start(self, job: Job) -> None:
        pickled = dumps(job.fn, "the sweep's main, with the globals that it uses,")
        self._busy[worker := self._idle.pop()] = job
        job.begin()
        self._send(worker, Order(pickled))

    def _send(self, worker: int, order: Order) -> None:
        self._calls[self._workers.send(worker, order)] = worker

    def _take(self, worker: int, message: Message) -> None:
        job = self._busy.get(worker)
        if job and message.kind in ("nothing", "report"):
            answer = job.hear(message.value) if message.kind == "report" else None
            self._send(worker, Order(answer=answer, stop=self._is_stopping))
            return
        if message.kind == "lost":
            self._send(worker, Order())
        else:
            self._idle.append(worker)
        if job:
            self._end(self._busy.pop(worker), message)

    def _end(self, job: Job, message: Message) -> None:
        self._losses[job] += message.kind == "lost"
        if message.kind == "returned":
            job.end(message)
        elif self._is_stopping:  # whatever went wrong, the signal may have caused it
            job.end(Message("interrupted"))
        elif message.kind == "lost" and self._losses[job] < _MOST_LOSSES:
            self._again.append(job)
        else:
            why = f"lost its host {_MOST_LOSSES} times" if message.kind == "lost" else "was stopped by a signal"
            job.end(message if message.kind == "failed" else Message("failed", Failure(NodeError, why)))
