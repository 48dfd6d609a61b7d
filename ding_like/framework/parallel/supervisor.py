"""The launcher's side of a run: it watches the nodes, and ends the run with the first cause."""

import logging
import math
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from ding_like.errors import DingLikeError, NodeError, PayloadError, PeerLost, RunError
from ding_like.framework.activity import GRACE_S
from ding_like.framework.interrupts import ECHO_S, STOPPING, handling_signals
from ding_like.framework.parallel.crew import Crew, Node
from ding_like.framework.parallel.health import Health
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.pickling import dumps
from ding_like.framework.parallel.processes import refuse_launch_on_import, script_is_a_file
from ding_like.framework.parallel.reports import Failure, explain_death, name_node
from ding_like.run.folder import RunFolder
from ding_like.run.logs import append_to_log

logger = logging.getLogger("ding_like")

_CAUSE_S = 1.0
"""How long a lost link waits for the news of what broke it."""


class _Job(NamedTuple):
    """Its field names begin the key path in an error."""

    main: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


def supervise(
    launch: Launch,
    main: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    on_call: Callable[[Any], object] | None = None,
) -> list[Any]:
    """Run `main` on every node, and return each one's result. `on_call` serves `call_launcher`."""
    refuse_launch_on_import()
    job, what = _Job(main, args, kwargs or {}), "main, with its arguments and the globals that it uses,"
    try:
        pickled = dumps(job, what)
    except PayloadError:
        # A script's function whose globals cannot travel: each node has its own, from importing the script.
        name = getattr(main, "__name__", "")
        if not (launch.script and script_is_a_file() and getattr(sys.modules["__main__"], name, None) is main):
            raise
        pickled = dumps(job._replace(main=partial(_call_in_script, name)), what)
    supervisor = _Supervisor(launch, on_call)
    nodes = supervisor.run(pickled)
    if supervisor.signum is not None:
        signal.raise_signal(supervisor.signum)  # to whoever handled it before
    return [pickle.loads(node.result) if node.result else None for node in nodes]


def _call_in_script(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(sys.modules["__main__"], name)(*args, **kwargs)


class _Supervisor:
    def __init__(self, launch: Launch, on_call: Callable[[Any], object] | None) -> None:
        self.signum: int | None = None
        self._launch, self._on_call = launch, on_call
        self._signalled_at = 0.0
        self._at_once = self._started = False
        self._run_folder: RunFolder | None = None
        self._health = Health(launch.heartbeat_timeout)
        self._verdict: tuple[float, DingLikeError | None] = (math.inf, None)
        """When the run fails, and why, unless something else happens first."""
        self._bell, self._ringer = socket.socketpair()

    def run(self, job: bytes) -> list[Node]:
        with self._bell, self._ringer, handling_signals(self._on_signal), ExitStack() as cleanup:
            self._crew = crew = Crew(self._launch, job, cleanup)
            status = "failed"
            try:
                start_by = time.monotonic() + self._launch.start_timeout
                self._start()
                self._watch(start_by)
                status = "interrupted" if self._at_once else ""
            finally:
                crew.end(self._bell, lambda: self._at_once)
                if status and self._run_folder is not None:
                    with suppress(RunError):  # it must not hide why the run failed
                        self._run_folder.mark(status)
        return crew.nodes

    def _on_signal(self, signum: int, frame: object) -> None:
        if self.signum is None:
            self.signum, self._signalled_at = signum, time.monotonic()
            self._at_once = not self._started  # no main has begun, so there is nothing to save
        elif time.monotonic() - self._signalled_at > ECHO_S:
            self._at_once = True
        self._ringer.send(b".")

    def _start(self) -> None:
        with ThreadPoolExecutor(1) as thread:
            starting = thread.submit(self._crew.start, lambda: self.signum is not None)
            starting.add_done_callback(lambda _: self._ringer.send(b"."))
            wait([self._bell], self._launch.start_timeout)
            if not starting.done() and not self._crew.nodes:
                self._crew.starter.stop_server()
        if (error := starting.exception()) and self.signum is None:
            raise self._late(self._launch.ids[len(self._crew.nodes)], f" ({error!r})") from error

    def _watch(self, start_by: float) -> None:
        """Until every `main` has ended. The first failure is raised."""
        nodes, interrupted = self._crew.nodes, False
        while not self._at_once and ((running := [node for node in nodes if node.end is None]) or self._verdict[1]):
            if self.signum is not None and not interrupted:
                interrupted = True
                logger.warning(STOPPING)
                for node in running:
                    node.tell("interrupt")
            # A node whose main has returned may still relay, or call listeners, so its failure counts too.
            watched: list[Any] = [
                self._bell,
                *(node.line for node in nodes),
                *(node.pool.process.sentinel for node in nodes),
            ]
            ready = wait(watched, self._health.period_s if running else 0)
            if self._bell in ready:
                self._bell.recv(64)
            for node in nodes:
                if node.line in ready:
                    self._hear(node)
                elif node.pool.process.sentinel in ready:
                    raise self._bury(node)
            self._check_deadlines(start_by, running)

    def _check_deadlines(self, start_by: float, running: list[Node]) -> None:
        now, nodes = time.monotonic(), self._crew.nodes
        if self._verdict[1] and (now > self._verdict[0] or not running):
            raise self._verdict[1]
        if not self._started and now > start_by:
            raise self._late(next(node.spec.node_id for node in nodes if node.address is None), "")
        if (frozen := self._health.check([node.spec.node_id for node in running])) is not None:
            node = nodes[self._launch.ids.index(frozen)]
            node.pool.process.kill()
            raise self._report(
                node,
                f"has shown no sign of life for {self._launch.heartbeat_timeout:g} s. It {node.activity}. "
                "If it was only paused, raise --heartbeat-timeout, or use --no-timeouts under a debugger.",
            )

    def _hear(self, node: Node) -> None:
        try:
            kind, value = node.line.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        nodes = self._crew.nodes
        match kind:
            case "died":
                raise self._bury(node)
            case "listening":
                node.address = value
                self._health.watch(node.spec.node_id, node.pool.process.pid, node.spec.activity_file)
                if all(other.address for other in nodes):
                    self._crew.starter.unlink_semaphores()
                    self._started = True
                    for other in nodes:
                        other.tell("answer", {each.spec.node_id: each.address for each in nodes})
            case "roles":
                node.roles = value
            case "folder":
                self._run_folder = RunFolder(Path(value))
                for other in nodes:
                    other.tell("folder", value)
            case "call":
                assert self._on_call is not None
                self._on_call(value)
                node.tell("answer")
            case "returned":
                node.end, node.result = kind, value
            case "interrupted":
                node.end = kind
                if self.signum is None:  # it went to that node alone
                    self._on_signal(value, None)
            case "failed":
                self._fail(node, value)

    def _fail(self, node: Node, failure: Failure) -> None:
        node.end = "failed"
        if failure.kind is PeerLost:
            self._verdict = min(
                self._verdict, (time.monotonic() + _CAUSE_S, NodeError(failure.message)), key=lambda v: v[0]
            )
        elif failure.kind is NodeError:
            raise NodeError(f"{name_node(node.spec.node_id, node.roles)} {failure.message}")
        else:
            raise failure.kind(failure.message)

    def _bury(self, node: Node) -> NodeError:
        node.end = "died"
        node.pool.process.join(GRACE_S)
        crash = node.spec.crash_file
        dump = crash.read_text(errors="replace") if crash.exists() else ""
        return self._report(node, explain_death(node.pool.process.exitcode, node.activity, dump))

    def _report(self, node: Node, what: str) -> NodeError:
        """For a node that can no longer write its own log."""
        message = f"{name_node(node.spec.node_id, node.roles)} {what}"
        if self._run_folder is not None:
            append_to_log(self._run_folder.path, node.spec.node_id, message)
        return NodeError(message)

    def _late(self, node: int, detail: str) -> NodeError:
        return NodeError(
            f"node {node} did not start{detail}. If it needs more than {self._launch.start_timeout:g} s, "
            "raise --start-timeout."
        )
