"""A launcher's node processes: it starts them, and ends them so that nothing is left."""

import multiprocessing
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ding_like.framework.activity import GRACE_S, Activity, read_activity
from ding_like.framework.parallel.greeting import launch_id, shared_token
from ding_like.framework.parallel.janitor import Janitor, kill_strays
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.line import Joined, LauncherLine
from ding_like.framework.parallel.node import NodeSpec, run_node
from ding_like.framework.parallel.processes import NodeProcess, Starter
from ding_like.run.options import RunOptions

_MAX_TEMP_DIR_BYTES = 64  # a socket's path holds 107


@dataclass
class Node:
    spec: NodeSpec
    line: Connection
    pool: NodeProcess
    address: str | None = None
    roles: list[str] = field(default_factory=list)
    joined: Joined | None = None
    end: str | None = None
    result: bytes = field(default=b"", repr=False)

    @property
    def activity(self) -> Activity:
        return read_activity(self.spec.activity_file)

    def tell(self, kind: str, value: Any = None) -> None:
        with suppress(OSError):
            self.line.send((kind, value))


class Crew:
    def __init__(self, launch: Launch, job: bytes, cleanup: ExitStack) -> None:
        self.nodes: list[Node] = []
        self._launch, self._job, self._environ = launch, job, dict(os.environ)
        self._id, self._generation = secrets.token_bytes(12), 0
        # Nothing can attach to ipc sockets in a private folder, so they need no token that others know.
        self._token = shared_token() if launch.protocol == "tcp" else secrets.token_bytes(32)
        self._janitor = Janitor()
        cleanup.callback(self._janitor.dismiss)
        usual = tempfile.gettempdir()
        parent = usual if len(usual.encode()) <= _MAX_TEMP_DIR_BYTES else "/tmp"
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ditask-", dir=parent)))
        self._janitor.mind_folder(self._folder)
        self.starter = Starter(self._folder, [__name__, *launch.preload], launch.script, self._janitor.mind_process)
        cleanup.callback(self.starter.close)

    def start(
        self, ranks: Iterable[int], options: RunOptions, restarts: Mapping[int, int], cancelled: Callable[[], bool]
    ) -> None:
        """Call it off the main thread. A rank that has a node gets a new one in its place."""
        launch, identity = self._launch, launch_id(self._id, self._generation)
        self._generation += 1
        for rank in ranks:
            if cancelled():
                return
            own = replace(options, restarts=restarts[launch.ids[rank]], speaks=rank == 0 and not self.nodes)
            spec = NodeSpec(launch, rank, self._folder, identity, self._token, self._job, self._environ, own)
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                pool = self.starter.start(LauncherLine(theirs, launch.heartbeat_timeout), run_node, spec)
            node, lost = Node(spec, ours, pool), self.nodes[rank : rank + 1]
            self.nodes[rank : rank + 1] = [node]
            for old in lost:
                node.roles = old.roles
                _release(old)
            self._janitor.mind_process(pool.process.pid, spec.activity_file)

    def remove(self, node: Node) -> None:
        node.end = "died"
        node.pool.process.kill()
        node.pool.process.join()

    def end(self, bell: Any, at_once: Callable[[], bool]) -> None:
        """Tell every node to exit, and kill those that take too long. `bell` rings when `at_once` may have changed."""
        for node in self.nodes:
            node.tell("exit")
        began = time.monotonic()
        living = {node.pool.process.sentinel: node for node in self.nodes if node.end != "died"}
        lines: list[Any] = [node.line for node in self.nodes]
        closed_at: dict[int, float] = {}
        while living and not at_once():
            events: list[Any] = wait([bell, *living, *lines], GRACE_S / 10)
            for ready in events:
                if ready is bell:
                    bell.recv(64)
                elif isinstance(ready, int):
                    del living[ready]
                elif not _drain(ready):  # a node that is sending a large result cannot exit until that is read
                    lines.remove(ready)
            now = time.monotonic()
            for sentinel, node in list(living.items()):
                activity = node.activity
                if activity.closing and now - began < activity.grace_s:
                    closed_at[sentinel] = now
                elif now - closed_at.get(sentinel, began) > GRACE_S:
                    del living[sentinel]
        for node in self.nodes:
            if node.pool.process.is_alive():
                node.pool.process.kill()
        for node in self.nodes:
            _release(node)
        if self._generation > 1 or any(node.end != "returned" for node in self.nodes):
            kill_strays(self._folder)


def _release(node: Node) -> None:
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
