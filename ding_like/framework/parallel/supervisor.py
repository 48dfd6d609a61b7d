"""The launcher's side of a run: it watches the nodes, and ends the run with the first cause, or recovers."""

import errno
import logging
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from ding_like.errors import DingLikeError, NodeError, PayloadError, PeerLost
from ding_like.framework.activity import GRACE_S
from ding_like.framework.interrupts import ECHO_S, STOPPING, handling_signals
from ding_like.framework.parallel.crew import Crew, Node
from ding_like.framework.parallel.health import Health
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.pickling import dumps
from ding_like.framework.parallel.processes import refuse_launch_on_import, script_is_a_file
from ding_like.framework.parallel.recovery import Losses
from ding_like.framework.parallel.reports import Failure, explain_death, name_node
from ding_like.run.folder import RunFolder
from ding_like.run.logs import append_to_log, clear_line
from ding_like.run.options import RunOptions

logger = logging.getLogger("ding_like")

_CAUSE_S = 1.0
"""How long a lost link waits for the news of what broke it."""


class _Restart(Exception):
    """Every node is ended, and started again."""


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
    options, losses = replace(launch.options), Losses(launch.options.retries)
    while True:
        supervisor = _Supervisor(launch, options, losses, on_call)
        done = supervisor.run(pickled)
        if supervisor.signum is not None:
            signal.raise_signal(supervisor.signum)  # to whoever handled it before
        if done or supervisor.signum is not None:
            return supervisor.results


def _call_in_script(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(sys.modules["__main__"], name)(*args, **kwargs)


class _Supervisor:
    def __init__(
        self, launch: Launch, options: RunOptions, losses: Losses, on_call: Callable[[Any], object] | None
    ) -> None:
        """It notes in `options` what a further try needs to know."""
        self.signum: int | None = None
        self._launch, self._options, self._losses, self._on_call = launch, options, losses, on_call
        self._profiles: dict[int, str] = {}
        self._resumable, self._ended, self._restarting = True, False, False
        self._signalled_at = 0.0
        self._at_once = self._started = False
        self._run_folder = (
            RunFolder(Path(options.run_dir)) if options.run_dir and losses.of_node and options.resume else None
        )
        self._health = Health(launch.heartbeat_timeout)
        self._verdict: tuple[float, Node, NodeError] | None = None
        """When a node counts as lost, and why, unless something else happens first."""
        self._bell, self._ringer = socket.socketpair()

    @property
    def results(self) -> list[Any]:
        return [pickle.loads(node.result) if node.result else None for node in self._crew.nodes]

    def run(self, job: bytes) -> bool:
        """False if the run is to be started again."""
        with self._bell, self._ringer, handling_signals(self._on_signal), ExitStack() as cleanup:
            self._crew = crew = Crew(self._launch, job, cleanup)
            status = "failed"
            try:
                start_by = time.monotonic() + self._launch.start_timeout
                self._start(range(self._launch.workers), self._options)
                self._watch(start_by)
                status = "interrupted" if self._at_once else ""
            except _Restart:
                status, self._restarting = "", True
                return False
            finally:
                crew.end(self._bell, lambda: self._at_once)
                if self.signum is not None and self._restarting:
                    status = "interrupted"
                if status and self._run_folder is not None:
                    with suppress(DingLikeError):  # it must not hide why the run failed
                        self._run_folder.mark(status)
        for _, table in sorted(self._profiles.items()):
            print(table, file=sys.stderr)
        return True

    def _on_signal(self, signum: int, frame: object) -> None:
        if self.signum is None:
            self.signum, self._signalled_at = signum, time.monotonic()
            self._at_once = not self._started  # no main has begun, so there is nothing to save
        elif time.monotonic() - self._signalled_at > ECHO_S:
            self._at_once = True
        self._ringer.send(b".")

    def _start(self, ranks: range, options: RunOptions) -> None:
        with ThreadPoolExecutor(1) as thread:
            starting = thread.submit(
                self._crew.start, ranks, options, self._losses.of_node, lambda: self.signum is not None
            )
            starting.add_done_callback(lambda _: self._ringer.send(b"."))
            wait([self._bell], self._launch.start_timeout)
            if not starting.done() and not self._crew.nodes:
                self._crew.starter.stop_server()
        if (error := starting.exception()) and self.signum is None:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise NodeError("the nodes cannot start: /dev/shm or the temporary folder is full") from error
            raise self._late(self._launch.ids[min(len(self._crew.nodes), ranks[-1])], f" ({error!r})") from error

    def _watch(self, start_by: float) -> None:
        """Until every `main` has ended. The first failure is raised."""
        nodes, interrupted = self._crew.nodes, False
        while not self._at_once and ((running := [node for node in nodes if node.end is None]) or self._verdict):
            if self.signum is not None and not interrupted:
                interrupted = True
                clear_line()
                logger.warning(STOPPING)
                for node in running:
                    node.tell("interrupt")
            # A node whose main has returned may still relay, or call listeners, so its failure counts too.
            living = [node for node in nodes if node.end != "died"]
            watched: list[Any] = [part for node in living for part in (node.line, node.pool.process.sentinel)]
            ready = wait([self._bell, *watched], self._health.period_s if running else 0)
            if self._bell in ready:
                self._bell.recv(64)
            for node in living:
                if node.end != "died" and node.line in ready:
                    self._hear(node)
                elif node.end != "died" and node.pool.process.sentinel in ready:
                    self._bury(node)
            self._check_deadlines(start_by, [node for node in nodes if node.end is None])

    def _check_deadlines(self, start_by: float, running: list[Node]) -> None:
        now, nodes = time.monotonic(), self._crew.nodes
        if self._verdict and (now > self._verdict[0] or not running):
            self._lose(*self._verdict[1:])
        if not self._started and now > start_by:
            raise self._late(next(node.spec.node_id for node in nodes if node.address is None), "")
        if (frozen := self._health.check([node.spec.node_id for node in running])) is not None:
            node = nodes[self._launch.ids.index(frozen)]
            what = (
                f"has shown no sign of life for {self._launch.heartbeat_timeout:g} s. It {node.activity}. "
                "If it was only paused, raise --heartbeat-timeout, or use --no-timeouts under a debugger."
            )
            self._crew.remove(node)
            self._lose(node, self._report(node, what))

    def _hear(self, node: Node) -> None:
        try:
            kind, value = node.line.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        nodes = self._crew.nodes
        match kind:
            case "died":
                self._bury(node)
            case "listening":
                node.address = value
                self._health.watch(node.spec.node_id, node.pool.process.pid, node.spec.activity_file)
                if all(other.address for other in nodes):
                    self._crew.starter.unlink_semaphores()
                    for other in [node] if self._started else nodes:
                        if self._run_folder is not None:
                            other.tell("folder", str(self._run_folder.path))
                        other.tell("answer", {each.spec.node_id: each.address for each in nodes})
                    self._started = True
            case "joined":
                node.joined, node.roles = value, value.roles
                self._options.tagged, self._resumable = True, value.resumable
            case "ended":
                self._ended = True
                for other in nodes:
                    if other.spec.replaces and other.joined is None:  # it has come too late
                        self._crew.remove(other)
            case "profile":
                self._profiles[node.spec.node_id] = value
            case "folder":
                self._run_folder = RunFolder(Path(value))
                for other in nodes:
                    other.tell("folder", value)
            case "call":
                assert self._on_call is not None
                self._on_call(value)
            case "returned":
                node.end, node.result = kind, value
            case "interrupted":
                node.end = kind
                if self.signum is None:  # it went to that node alone
                    self._on_signal(value, None)
            case "failed":
                self._fail(node, value)
        if kind in ("joined", "ended", "profile", "folder", "call"):
            node.tell("answer")

    def _fail(self, node: Node, failure: Failure) -> None:
        node.end = "failed"
        if failure.kind is PeerLost:
            self._verdict = self._verdict or (time.monotonic() + _CAUSE_S, node, NodeError(failure.message))
        elif failure.kind is NodeError:
            self._lose(node, NodeError(f"{name_node(node.spec.node_id, node.roles)} {failure.message}"))
        else:
            raise failure.kind(failure.message)

    def _bury(self, node: Node) -> None:
        node.end = "died"
        node.pool.process.join(GRACE_S)
        crash = node.spec.crash_file
        dump = crash.read_text(errors="replace") if crash.exists() else ""
        self._lose(node, self._report(node, explain_death(node.pool.process.exitcode, node.activity, dump)))

    def _lose(self, node: Node, error: NodeError) -> None:
        """Raise the error, start everything again, or replace the node."""
        clear_line()
        options, others = self._options, [other for other in self._crew.nodes if other is not node]
        if not (options.retries and options.tagged) or self.signum is not None:
            raise error
        spare = node.spec.replaces or (node.joined is not None and node.joined.replaceable)
        self._health.forget(node.spec.node_id)
        if self._ended:
            if node.end != "died":
                raise error
            if not spare:
                self._run_folder = None  # its summary stands
                raise NodeError(f"{error}\nThe run had finished and was saved, but main had not returned.")
            logger.warning("%s\nThe run had already ended.", error)
        elif spare and self._verdict is None and all(other.joined and other.end is None for other in others):
            self._losses.count(node.spec.node_id, error, "It is replaced, and the run goes on")
            self._crew.remove(node)
            roles = [each.roles for each in self._crew.nodes]
            self._start(range(node.spec.rank, node.spec.rank + 1), replace(options, roles=roles))
        elif self._resumable:
            self._losses.count(node.spec.node_id, error, "The run goes on from its last checkpoint")
            if self._run_folder is not None:
                options.run_dir, options.resume = str(self._run_folder.path), True
            raise _Restart
        else:
            raise NodeError(f"{error}\nWithout a CkptSaver there is no checkpoint for --auto-recover to go on from.")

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
