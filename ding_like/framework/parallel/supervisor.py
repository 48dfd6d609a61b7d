"""The launcher's side of a run: it starts the nodes, watches them, and leaves nothing behind."""

import dataclasses
import logging
import multiprocessing
import pickle
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ding_like.errors import NodeError, PeerLost
from ding_like.framework.interrupts import ECHO_S, handling_signals
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.node import GRACE_S, LauncherLine, NodeSpec, run_node
from ding_like.framework.parallel.pickling import dumps
from ding_like.framework.parallel.processes import NodeProcess, Starter, refuse_launch_on_import
from ding_like.framework.parallel.reports import explain_death
from ding_like.run.folder import RunFolder

logger = logging.getLogger("ding_like")

_MAX_FOLDER_BYTES = 80  # a socket's path holds 107


@dataclass
class _Node:
    spec: NodeSpec
    line: Connection
    pool: NodeProcess
    started: bool = False
    end: str | None = None
    result: bytes = field(default=b"", repr=False)

    def tell(self, word: str) -> None:
        with suppress(OSError):
            self.line.send(word)


def supervise(
    launch: Launch,
    main: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    on_call: Callable[[Any], object] | None = None,
) -> list[Any]:
    """Run `main` on every node, and return each one's result. `on_call` serves `call_launcher`."""
    refuse_launch_on_import()
    job = dumps((main, args, kwargs or {}), "main, with its arguments and the globals that it uses,")
    supervisor = _Supervisor(launch, job, on_call)
    supervisor.run()
    if supervisor.signum is not None:
        signal.raise_signal(supervisor.signum)  # to whoever handled it before
    return [pickle.loads(node.result) if node.result else None for node in supervisor.nodes]


class _Supervisor:
    def __init__(self, launch: Launch, job: bytes, on_call: Callable[[Any], object] | None) -> None:
        self.nodes: list[_Node] = []
        self.signum: int | None = None
        self._launch, self._job, self._on_call = launch, job, on_call
        self._signalled_at = 0.0
        self._at_once = False
        self._run_folder: RunFolder | None = None
        self._bell, self._ringer = socket.socketpair()

    def run(self) -> None:
        with self._bell, self._ringer, handling_signals(self._on_signal), ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ditask-", dir=_short_temp_dir())))
            starter = Starter(folder, [__name__, *self._launch.preload], self._launch.script)
            stack.callback(starter.close)
            status = "failed"
            try:
                self._start(starter, folder)
                self._watch(starter)
                status = "interrupted" if self._at_once else ""
            finally:
                self._end_nodes()
                if status and self._run_folder is not None:
                    self._run_folder.mark(status)

    def _on_signal(self, signum: int, frame: object) -> None:
        if self.signum is None:
            self.signum, self._signalled_at = signum, time.monotonic()
        elif time.monotonic() - self._signalled_at > ECHO_S:
            self._at_once = True
        self._ringer.send(b".")

    def _start(self, starter: Starter, folder: Path) -> None:
        def start_all() -> None:
            for node_id in range(self._launch.workers):
                if self.signum is not None:
                    return
                launch = self._launch
                options = dataclasses.replace(launch.options, speaks=node_id == 0)
                spec = NodeSpec(
                    node_id, launch.workers, folder, launch.topology, launch.start_timeout, options, self._job
                )
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    self.nodes.append(_Node(spec, ours, starter.start(LauncherLine(theirs, folder), run_node, spec)))

        with ThreadPoolExecutor(1) as thread:
            starting: Future[None] = thread.submit(start_all)
            starting.add_done_callback(lambda _: self._ringer.send(b"."))
            wait([self._bell], self._launch.start_timeout)
            if not starting.done() and not self.nodes:
                starter.stop_server()
        if (error := starting.exception()) and self.signum is None:
            raise NodeError(
                f"node {len(self.nodes)} did not start: {error!r}. If it needs longer, raise --start-timeout."
            ) from error

    def _watch(self, starter: Starter) -> None:
        """Until every `main` has ended. The first failure is raised."""
        interrupted = False
        while (running := [node for node in self.nodes if node.end is None]) and not self._at_once:
            if self.signum is not None and not interrupted:
                interrupted = True
                logger.warning("Stopping. Interrupt again to stop at once, without saving.")
                for node in running:
                    node.tell("interrupt")
            # A node whose main has returned may still be the star's hub, so its death counts too.
            sentinels = [node.pool.process.sentinel for node in self.nodes if node.end != "died"]
            ready = wait([self._bell, *(node.line for node in running), *sentinels])
            if self._bell in ready:
                self._bell.recv(64)
            for node in self.nodes:
                if node.end is None and node.line in ready:
                    self._hear(node)
                elif node.pool.process.sentinel in ready:
                    self._bury(node)
            if all(node.started for node in self.nodes):
                starter.unlink_semaphores()

    def _hear(self, node: _Node) -> None:
        try:
            kind, value = node.line.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        match kind:
            case "died":
                self._bury(node)
            case "started":
                node.started = True
            case "folder":
                self._run_folder = RunFolder(Path(value))
            case "call":
                assert self._on_call is not None
                self._on_call(value)
                node.tell("answer")
            case "returned":
                node.end, node.result = kind, value
            case "interrupted":
                node.end = kind
                self.signum = self.signum or signal.SIGTERM  # it may have gone to that node alone
            case "failed":
                node.end = kind
                raise (NodeError if value.kind is PeerLost else value.kind)(value.message)

    def _bury(self, node: _Node) -> None:
        node.end = "died"
        node.pool.process.join(GRACE_S)
        if self.signum is not None and not node.started:
            return
        crash = node.spec.crash_file
        dump = crash.read_text(errors="replace") if crash.exists() else ""
        raise NodeError(explain_death(node.spec.node_id, node.pool.process.exitcode, dump))

    def _end_nodes(self) -> None:
        for node in self.nodes:
            node.tell("exit")
        deadline = time.monotonic() + GRACE_S
        living = {node.pool.process.sentinel: node for node in self.nodes if node.end != "died"}
        lines: list[Any] = [node.line for node in self.nodes]
        while living and not self._at_once and (left := deadline - time.monotonic()) > 0:
            for ready in wait([self._bell, *living, *lines], left):
                if ready is self._bell:
                    self._bell.recv(64)
                elif isinstance(ready, int):
                    del living[ready]
                elif not _drain(ready):  # a node that is sending a large result cannot exit until that is read
                    lines.remove(ready)
        for node in self.nodes:
            if node.pool.process.is_alive():
                node.pool.process.kill()
        for node in self.nodes:
            node.pool.process.join()
            node.pool.process.close()
            node.pool.release()
            node.line.close()


def _drain(line: Any) -> bool:
    try:
        line.recv_bytes()
    except (EOFError, OSError):
        return False
    return True


def _short_temp_dir() -> str:
    usual = tempfile.gettempdir()
    return usual if len(usual.encode()) + len("/ditask-12345678") <= _MAX_FOLDER_BYTES else "/tmp"
