"""A sweep's workers as Ray actors. Each forks its jobs from a server of its own."""

import os
import socket
import tempfile
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from ding_like.entry.platforms.on_ray import actor_options, connected, prepare_actor, requests
from ding_like.entry.platforms.spec import Spec
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.workers import Host, Message, Order
from ding_like.errors import RunError, UsageError
from ding_like.framework.parallel.launch.settings import START_TIMEOUT_S
from ding_like.framework.parallel.roles import Role
from ding_like.system.source_digests import own_version


class RayWorkers:
    def __init__(
        self, address: str, spec: Spec, definition: Definition, jobs: int | None, folder: Path, cleanup: ExitStack
    ) -> None:
        if unknown := spec.resources.keys() - {Role.LEARNER}:
            raise UsageError(f"a sweep's run is one process, with the resources of 'learner', not of {min(unknown)!r}")
        cleanup.enter_context(connected(address, Path(definition.package), START_TIMEOUT_S))
        available = ray.cluster_resources()
        has_gpu = "GPU" in available and (definition.config.get("learn") or {}).get("device") != "cpu"
        wanted = requests([Role.LEARNER], spec, has_gpu)
        room = min((available.get(name, 0) // amount for name, amount in wanted.items() if amount), default=1)
        self.count, self.cores = min(jobs or max(int(room), 1), definition.runs), max(int(wanted["CPU"]), 1)
        marker = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".hosts-"))  # noqa: SIM115
        self._arguments = Path(marker.name), own_version(), os.environ.get("OMP_NUM_THREADS")
        self._kind: Any = ray.remote(_Actor).options(**actor_options(wanted))
        self._actors: dict[int, Any] = {}

    def send(self, worker: int, order: Order) -> Future[Message]:
        if worker not in self._actors:
            self._actors[worker] = self._kind.remote(*self._arguments)
        reply: Future[Message] = Future()

        def pass_on(call: Future[Message]) -> None:
            if isinstance(error := call.exception(), RayActorError):
                del self._actors[worker]
                reply.set_result(Message("lost"))
            elif error:
                reply.set_exception(error.cause if isinstance(error, RayTaskError) else RunError(f"Ray: {error}"))
            else:
                reply.set_result(call.result())

        self._actors[worker].handle.remote(worker, order).future().add_done_callback(pass_on)
        return reply


class _Actor:
    def __init__(self, marker: Path, version: str, threads: str | None) -> None:
        prepare_actor(threads)
        self._marker, self._version = marker, version
        self._host: Host | None = None

    def handle(self, worker: int, order: Order) -> Message:
        if self._host is None:
            self._check()
            self._host = Host(ExitStack())  # Ray kills the actor, and then the host's own cleanup process does the rest
        return self._host.handle(worker, order)

    def _check(self) -> None:
        host = socket.gethostname()
        if self._version != own_version():
            raise RunError(f"{host} has ding_like {own_version()}, and this one {self._version}. Install the same.")
        if not self._marker.exists():
            raise UsageError(
                f"the host {host} does not see {self._marker.parent}, where its runs would be kept. "
                "Put --sweep-dir on a file system that all hosts share, under the same path."
            )
