"""A launcher's node processes: it starts them, and ends them so that nothing is left."""

import multiprocessing
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ding_like.framework.activity import GRACE_S, Activity, read_activity
from ding_like.framework.parallel.greeting import shared_token
from ding_like.framework.parallel.janitor import Janitor, kill_strays
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.line import LauncherLine
from ding_like.framework.parallel.node import NodeSpec, run_node
from ding_like.framework.parallel.processes import NodeProcess, Starter

_MAX_TEMP_DIR_BYTES = 64  # a socket's path holds 107


@dataclass
class Node:
    spec: NodeSpec
    line: Connection
    pool: NodeProcess
    address: str | None = None
    roles: list[str] = field(default_factory=list)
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

    def start(self, cancelled: Callable[[], bool]) -> None:
        """Call it off the main thread."""
        launch_id = secrets.token_bytes(16)
        for rank in range(self._launch.workers):
            if cancelled():
                return
            spec = NodeSpec(self._launch, rank, self._folder, launch_id, self._token, self._job, self._environ)
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                pool = self.starter.start(LauncherLine(theirs, self._launch.heartbeat_timeout), run_node, spec)
            self.nodes.append(Node(spec, ours, pool))
            self._janitor.mind_process(pool.process.pid, spec.activity_file)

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
            node.pool.process.join()
            node.pool.process.close()
            node.pool.release()
            node.line.close()
        if any(node.end != "returned" for node in self.nodes):
            kill_strays(self._folder)


def _drain(line: Any) -> bool:
    try:
        line.recv_bytes()
    except (EOFError, OSError):
        return False
    return True
