"""Runs each node in a Ray actor. The actor is the launcher of that one node, and `ditask` supervises them all."""

import logging
import math
import os
import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ding_like.config.layers import merged
from ding_like.entry.platforms.spec import Spec
from ding_like.errors import DingLikeError, RunError, UsageError, suggest
from ding_like.framework.parallel.hosts.agent import Agent
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.hosts.guests import Guests
from ding_like.framework.parallel.hosts.remote import RemoteNodes, concluding
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.launcher import pickle_job, supervise
from ding_like.framework.parallel.roles import Role, default_roles
from ding_like.framework.parallel.transport.acceptor import Acceptor
from ding_like.framework.parallel.transport.tls import LAUNCHER, dial
from ding_like.run.folder import METRICS
from ding_like.run.sweep_folder import SWEEP
from ding_like.system.clock import Deadline
from ding_like.system.source_digests import own_version
from ding_like.system.threads import in_thread

logger = logging.getLogger("ding_like")

Resources = dict[str, float]
_NOTICE_S = 10.0
_HOSTS_EVERY_S, _WATCHER = 2.0, -1
_TRIES = 3
"""Starting an actor is retried, because Ray keeps placing actors on a dead host until it notices the death."""


def run_on_ray(launch: Launch, main: Callable[[], object], address: str, package: Path, spec: Spec) -> None:
    options = launch.options
    options.home = str(Path.cwd())
    options.run_dir = options.run_dir and str(Path(options.run_dir).expanduser().absolute())
    roles = options.roles or default_roles(Role.LEARNER, [Role.COLLECTOR, Role.EVALUATOR], launch.workers)
    known = sorted({*Role, *(role for own in roles for role in own)})
    for role in spec.resources.keys() - known:
        raise UsageError(f"--platform-spec has resources for {role!r}, which is no node's role.{suggest(role, known)}")
    with connected(address, package, launch.start_timeout):
        device = (merged(*options.layers).get("learn") or {}).get("device")
        has_gpu = device != "cpu" and "GPU" in ray.cluster_resources()
        placer = _Placer(launch, pickle_job(launch, main), roles, [requests(own, spec, has_gpu) for own in roles])
        remote = [RemoteNodes([node], None, placer.start_agent, launch.heartbeat_timeout) for node in launch.ids]
        with closing(Guests()) as guests, closing(placer), concluding(lambda: [*remote, *guests.groups]):
            guests.number_from(max(launch.ids) + 1)
            if launch.elastic:
                placer.add_guests_as_hosts_come(guests, requests([Role.COLLECTOR], spec, has_gpu))
            supervise(launch, remote, guests, None)


def requests(roles: list[str], spec: Spec, has_gpu: bool) -> Resources:
    """Return a node's Ray resources: for each resource, the most that any of the node's roles asks for."""
    wanted: Resources = {} if roles else {"CPU": 1}
    for role in roles:
        given = {
            name.upper() if name.upper() in ("CPU", "GPU") else name: it
            for name, it in spec.resources.get(role, {}).items()
        }
        for name, amount in ({"CPU": 1, "GPU": int(has_gpu and role == Role.LEARNER)} | given).items():
            wanted[name] = max(amount, wanted.get(name, 0))
    return {name: amount for name, amount in wanted.items() if amount or name == "CPU"}


@contextmanager
def connected(address: str, package: Path, timeout: float) -> Iterator[None]:
    """Connect to Ray on a thread, where Ray installs no signal handlers and its minutes of retries can be abandoned."""
    stored = [file.parent.name for name in (METRICS, SWEEP) for file in package.glob(f"*/{name}")]
    # If the package is a clone of ding_like, the shipped copy would lack the kernels and shadow the installed one.
    shipped = {"working_dir": str(package), "excludes": [f"/{name}/" for name in ["ding_like", "runs", *stored]]}
    connecting: Future[object] = Future()

    def connect() -> None:
        try:
            connecting.set_result(ray.init(address, runtime_env=shipped, logging_level=logging.ERROR))
        except BaseException as error:
            connecting.set_exception(error)

    in_thread("ray", connect)
    try:
        Deadline(timeout).get(connecting.result)
    except Exception as error:
        reason = error if connecting.done() else f"no answer in {timeout:g} s (--start-timeout)"
        raise RunError(f"cannot start on the Ray cluster at {address} (RAY_ADDRESS): {reason}") from None
    try:
        yield
    finally:
        ray.shutdown()


class _Placer:
    def __init__(self, launch: Launch, job: bytes, roles: list[list[str]], wanted: list[Resources]) -> None:
        self._launch, self._job, self._token = launch, job, secrets.token_bytes(32)
        self._wanted = dict(zip(launch.ids, wanted, strict=True))
        self._lead = launch.ids[next((rank for rank, own in enumerate(roles) if Role.LEARNER in own), 0)]
        self._kind, self._here = ray.remote(_Actor), ray.get_runtime_context().get_node_id()
        self._leads_host = self._here
        """The lead writes the run folder, so it should start on this host, and restart on the host where it ran."""
        self._actors: dict[int, Any] = {}
        self._is_placed = {node: threading.Event() for node in launch.ids}
        self._in_ray = {node: threading.Lock() for node in launch.ids}
        self._is_closed = False
        self._hosts_of_guests: dict[int, str] = {}

    def add_guests_as_hosts_come(self, guests: Guests, wanted: Resources) -> None:
        """Fill each host that joins the cluster from now on with collectors."""
        known = {host["NodeID"] for host in ray.nodes()}
        self._in_ray[_WATCHER] = threading.Lock()

        def watch() -> None:
            with suppress(RunError):  # the run has ended
                while True:
                    time.sleep(_HOSTS_EVERY_S)
                    with self._calling_ray(_WATCHER):
                        new = [host for host in ray.nodes() if host["Alive"] and host["NodeID"] not in known]
                    for host in new:
                        known.add(host["NodeID"])
                        room = [host["Resources"].get(name, 0) // amount for name, amount in wanted.items() if amount]
                        for node in guests.new_ids(int(min(room, default=1))):
                            self._wanted[node], self._hosts_of_guests[node] = wanted, host["NodeID"]
                            self._in_ray[node] = threading.Lock()
                            guests.add(RemoteNodes([node], None, self.start_agent, self._launch.heartbeat_timeout))

        in_thread("ray-hosts", watch)

    def close(self) -> None:
        """Stop all calls into Ray before it shuts down. A later call would end the process and lose the run's error."""
        self._is_closed = True
        for lock in list(self._in_ray.values()):
            if lock.acquire(timeout=_NOTICE_S):
                lock.release()

    def start_agent(self, group: RemoteNodes) -> ssl.SSLSocket:
        """Start an actor for the group's node, and return a connection to it.

        This runs on its own thread, and waits as long as Ray does, since the supervisor enforces the deadline.
        """
        (node,) = group.ids
        for other, is_placed in self._is_placed.items():
            if self._turn(other) < self._turn(node):
                group.where = f", which waits until Ray has {self._request(other)} for node {other},"
                is_placed.wait()
        group.where = f", which asks Ray for {self._request(node)},"
        with self._calling_ray(node):
            version, host, port, place = self._start_actor(node)
        group.where = f" on {host}"
        if version != own_version():
            raise RunError(
                f"it has ding_like {version}, and this launcher {own_version()}. Install the same on every host"
            )
        if node in self._is_placed:
            self._is_placed[node].set()
        if node == self._lead:
            self._leads_host = place
            if place != self._here:
                logger.warning("This host has no room for the learner, so the run folder is on %s.", host)
        with self._calling_ray(node):
            threads = os.environ.get("OMP_NUM_THREADS")
            self._actors[node].serve.remote(self._launch, node, self._job, self._token, threads)
        return dial(f"tcp://{host}:{port}", self._token, LAUNCHER)

    @contextmanager
    def _calling_ray(self, node: int) -> Iterator[None]:
        with self._in_ray[node]:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._is_closed:
            raise RunError("the run has ended")

    def _answers(self, listening: Any, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not ray.wait([listening], timeout=0.2)[0]:
            self._check_open()
            if time.monotonic() > deadline:
                return False
        return True

    def _request(self, node: int) -> str:
        return ", ".join(f"{amount:g} {name}" for name, amount in self._wanted[node].items())

    def _turn(self, node: int) -> tuple[bool, int, float]:
        """Return the sort key for placement. Nodes that fit anywhere come last, so as not to take others' room."""
        return node != self._lead, -len(self._wanted[node]), -self._wanted[node]["CPU"]

    def _start_actor(self, node: int, tries: int = _TRIES) -> Any:
        try:
            listening = self._place(node, may_move=False).listen.remote()
            # Wait before moving the lead: its host may only be busy with an actor that has just been ended.
            patience = min(_NOTICE_S, self._launch.start_timeout / 3)
            if node == self._lead and not self._answers(listening, patience):
                listening = self._place(node, may_move=True).listen.remote()
            if not self._answers(listening, _NOTICE_S):
                logger.warning("Node %d still waits for Ray to find it %s.", node, self._request(node))
                self._answers(listening, math.inf)
            return ray.get(listening)
        except (RayError, ValueError) as error:
            if isinstance(error, RayActorError) and tries > 1:
                return self._start_actor(node, tries - 1)
            raise RunError(f"Ray cannot start it: {error}") from None

    def _place(self, node: int, may_move: bool) -> Any:
        if node in self._actors:
            ray.kill(self._actors.pop(node))
        # `soft` alone passes over a host that is dead or too small, but waits for a busy one for ever.
        preferred = NodeAffinitySchedulingStrategy(self._leads_host, soft=True, _spill_on_unavailable=may_move)
        strategy = preferred if node == self._lead else "DEFAULT"
        if node in self._hosts_of_guests:
            strategy = NodeAffinitySchedulingStrategy(self._hosts_of_guests[node], soft=False)
        options = actor_options(self._wanted[node])
        self._actors[node] = self._kind.options(**options, scheduling_strategy=strategy).remote()
        return self._actors[node]


def prepare_actor(threads: str | None) -> None:
    """`threads` is the launcher's OMP_NUM_THREADS."""
    # Ray sets OMP_NUM_THREADS to the number of CPUs requested, but the run's result depends on the thread count.
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update({"OMP_NUM_THREADS": threads} if threads else {})
    if not ray.get_gpu_ids():  # Ray would let an actor that reserved no GPU see all the GPUs of its host
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def actor_options(wanted: Resources) -> dict[str, Any]:
    rest = dict(wanted)
    named = {"num_cpus": rest.pop("CPU"), "num_gpus": rest.pop("GPU", 0), "memory": rest.pop("memory", None)}
    return {**named, "resources": rest}


class _Actor:
    def listen(self) -> tuple[str, str, int, str]:
        self._host = ray.util.get_node_ip_address()
        self._server = socket.create_server((self._host, 0))
        return own_version(), self._host, self._server.getsockname()[1], ray.get_runtime_context().get_node_id()

    def serve(self, launch: Launch, node: int, job: bytes, token: bytes, threads: str | None) -> None:
        prepare_actor(threads)
        own = replace(launch, workers=1, node_ids=node, roles=None, address=self._host, sends_console=True)
        callers: queue.SimpleQueue[ssl.SSLSocket] = queue.SimpleQueue()
        with closing(Acceptor([self._server], token, LAUNCHER, lambda caller, host: callers.put(caller))):
            caller = callers.get()
        connection = LauncherConnection(lambda: caller, launch.heartbeat_timeout)
        with suppress(DingLikeError):  # `ditask` reports the error
            Agent(own, job, token, connection, "ditask").serve(hears_signals=False)
