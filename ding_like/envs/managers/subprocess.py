"""The `subprocess` manager: worker processes with several envs each, which write into shared memory."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ding_like.envs.buffers import Buffers, shared_file, size_of
from ding_like.envs.managers.protocol import Event, Fault, Job
from ding_like.envs.managers.worker_main import STEP, Host
from ding_like.envs.managers.worker_process import Lost, WorkerProcess, request
from ding_like.envs.scores import Episode
from ding_like.errors import DingLikeError, RunError
from ding_like.framework.parallel.roles import Seat
from ding_like.system.core_spreading import spread_over_cores

_STEPS_A_LOOK = 16
"""For each worker. Reading its core takes about as long as a round trip."""


class SubprocessManager:
    def __init__(self, job: Job, workers: int) -> None:
        count, first = len(job.indices), job.indices.start
        self._job = replace(job, recipe=job.recipe.portable())
        self._memory = shared_file(size_of(job.spaces, count))
        self.buffers = Buffers(job.spaces, count, mmap.mmap(self._memory.fileno(), 0))
        shares = [Seat(rank, workers).share(count) for rank in range(workers)]
        self._workers: dict[range, WorkerProcess] = {}
        self._missing = [range(first + share.start, first + share.stop) for share in shares]
        """The blocks of envs that have no worker."""
        self._steps = 0
        self._lost: list[Fault] = []
        """Faults of lost workers. The next `step` or `start` reports them, whichever request failed."""

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers.values()]

    def start(self, seeds: Mapping[int, int], steps: int, cap: int | None) -> list[Event]:
        new, self._missing, self._lost = self._missing, [], []
        for block in new:
            self._workers[block] = WorkerProcess(self._job.timeouts, self._memory.fileno())
        self._workers = dict(sorted(self._workers.items(), key=lambda item: item[0].start))
        self._ask({block: self._opening(block) for block in new})
        return self._ask_about(seeds, "start", steps, cap)

    def restore(self, saved: Mapping[int, dict[str, Any]], steps: int) -> list[Event]:
        return self._ask_about(saved, "restore", steps)

    def pause(self, indices: Sequence[int], close: bool) -> list[Event]:
        return self._ask_about(dict.fromkeys(indices), "pause", close)

    def dump(self) -> list[dict[str, Any] | str | None]:
        states = self._ask_all(request(Host.ask, "dump"))
        return [None] * len(self._job.indices) if self._lost else states

    def step(self) -> list[Event]:
        self._steps += 1
        if not self._steps % (_STEPS_A_LOOK * max(len(self._workers), 1)):
            spread_over_cores([worker.process for worker in self._workers.values()])
        events = self._ask(dict.fromkeys(self._workers, STEP)) + self._lost
        return [Episode(*event) if type(event) is tuple else event for event in events] if events else events

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        results = self._ask_all(request(Host.ask, "call", name, args, kwargs, what=f"the arguments of {name!r}"))
        for fault in self._lost:
            if fault.reason:
                what = f"{self._job.name} env {fault.env} {fault.reason}, so {name!r} has no result."
                raise RunError(f"{what}\n{fault.trace}".rstrip())
        return results

    def read(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self._ask_all(request(Host.ask, "read", fn))

    def set_attr(self, name: str, value: Any) -> list[bool]:
        """Set an attribute of every env. An env whose worker was lost gets it when it is rebuilt."""
        return self._ask_all(request(Host.ask, "set_attr", name, value, what=f"the value of {name!r}"))

    def close(self) -> None:
        workers = list(self._workers.values())
        with self._memory, ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.stop)
            for worker in workers:
                worker.abandon()
            self._ask(dict.fromkeys(self._workers, request(Host.ask, "close")))
            for worker in workers:
                worker.dismiss()
        self._workers = {}

    def _opening(self, block: range) -> bytes:
        whole = self._job.indices
        rows = slice(block.start - whole.start, block.stop - whole.start)
        return request(Host.open, replace(self._job, indices=block), self._workers[block].memory, len(whole), rows)

    def _ask(self, requests: Mapping[range, bytes]) -> list[Any]:
        """Send each worker its request, and return the replies' lists joined in env order."""
        for block, message in requests.items():
            self._workers[block].send(message)
        results, errors = [], []
        for block in requests:
            try:
                reply = self._workers[block].receive()
            except Lost as lost:
                self._lost += self._drop_worker(block, lost.fault)
                continue
            if isinstance(reply, DingLikeError):
                errors.append(reply)
            elif reply:
                results += reply
        if errors:
            raise errors[0]
        return results

    def _ask_about(self, by_env: Mapping[int, Any], method: str, *args: Any) -> list[Event]:
        own = {block: {index: by_env[index] for index in block if index in by_env} for block in self._workers}
        events = self._ask({block: request(Host.ask, method, own[block], *args) for block in own if own[block]})
        return events + self._lost

    def _ask_all(self, message: bytes) -> list[Any]:
        return self._ask(dict.fromkeys(self._workers, message))

    def _drop_worker(self, block: range, fault: Fault) -> list[Fault]:
        """Drop a lost worker and return its envs' faults.

        The env to blame gets its own worker, to protect the others.
        """
        del self._workers[block]
        if fault.env not in block:
            self._missing.append(block)
            fault = fault._replace(env=block.start, reason=f"is in a worker that {fault.reason}")
        else:
            parts = range(block.start, fault.env), range(fault.env, fault.env + 1), range(fault.env + 1, block.stop)
            self._missing += filter(None, parts)
        return [fault if index == fault.env else Fault(index, None) for index in block]
