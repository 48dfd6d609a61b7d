"""Starts and watches a launcher's own node processes, and ends them so that nothing is left behind."""

import errno
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from ding_like.errors import NodeError
from ding_like.framework.parallel.launch.control_pipe import ControlPipe
from ding_like.framework.parallel.launch.exit_reports import explain_death, too_late
from ding_like.framework.parallel.launch.folder_writer import FolderWriter, hold_folder
from ding_like.framework.parallel.launch.health import Health
from ding_like.framework.parallel.launch.node import NodeSpec, run_node
from ding_like.framework.parallel.launch.node_group import News, Order
from ding_like.framework.parallel.launch.processes import SERVER_DIED, NodeProcess, Starter
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.transport.introductions import generation_of
from ding_like.system.activity import GRACE_S, Activity, read_activity
from ding_like.system.clock import Deadline, Stopwatch
from ding_like.system.env_calls import is_envs_doing
from ding_like.system.signal_wakeup import SignalWakeup, wait


@dataclass
class _Process:
    spec: NodeSpec
    pipe: Connection
    pool: NodeProcess
    listens: bool = False
    dead: bool = False

    @property
    def activity(self) -> Activity:
        return read_activity(self.spec.activity_file)

    def news(self, kind: str, value: Any) -> News:
        return News(self.spec.node_id, generation_of(self.spec.order.identity), kind, value)


class LocalNodes:
    where, renewable = "", True

    def __init__(self, launch: Launch, job: bytes, token: bytes, wakeup: SignalWakeup, cleanup: ExitStack) -> None:
        self.ids, self.host = launch.ids, launch.outward_host
        self._nodes: dict[int, _Process] = {}
        self._launch, self._job, self._token, self._environ = launch, job, token, dict(os.environ)
        self._wakeup = wakeup
        self._health = Health(launch.heartbeat_timeout)
        self._starter = Starter([__name__, *launch.preload], launch.script, cleanup)
        self._folder_writer = cleanup.enter_context(closing(FolderWriter(wakeup)))

    @property
    def waitables(self) -> list[Any]:
        # A node whose main has returned may still relay, or call listeners, so its failure counts too.
        return [it for node in self._nodes.values() if not node.dead for it in (node.pipe, node.pool.process.sentinel)]

    def start(self, order: Order) -> None:
        with ThreadPoolExecutor(1) as thread:
            starting = thread.submit(self._start, order)
            starting.add_done_callback(lambda _: self._wakeup.set())
            deadline = Deadline(self._launch.start_timeout)
            while not starting.done() and self._wakeup.signum is None and not deadline.passed:
                wait([self._wakeup], deadline.left_s)
                self._wakeup.clear()
            if (late := not starting.done()) and not self._nodes:
                self._starter.stop_server()
        if (error := starting.exception()) and self._wakeup.signum is None:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise NodeError("the nodes cannot start: /dev/shm or the temporary folder is full") from error
            node = next((node for node in order.options if node not in self._nodes), list(order.options)[-1])
            if late:
                raise too_late(f"node {node}", self._launch.start_timeout) from error
            cause = SERVER_DIED if isinstance(error, EOFError | ConnectionError) else repr(error)
            raise NodeError(f"node {node} did not start: {cause}") from error

    def news(self, ready: Sequence[Any]) -> Iterator[News]:
        for node in list(self._nodes.values()):
            if not node.dead and (node.pipe in ready or node.pool.process.sentinel in ready):
                yield (node.pipe in ready and self._hear(node)) or self._report_death(node)
        for node_id, vitals in self._health.check():
            if (node := self._nodes[node_id]).dead:
                continue
            if vitals.env_hangs:
                self.remove(node_id)
                yield node.news("died in env", "was killed, since an env did not return from a call.")
            elif vitals.frozen:
                what = (
                    f"has shown no sign of life for {self._launch.heartbeat_timeout:g} s. It {vitals.activity}. "
                    "If it was only paused, raise --heartbeat-timeout, or use --no-timeouts under a debugger."
                )
                self.remove(node_id)
                yield node.news("died", what)
            else:
                yield node.news("activity", vitals)

    def tell(self, node: int, kind: str, value: Any = None) -> None:
        with suppress(OSError, KeyError):  # the node has died, or a signal has cut the start short
            self._nodes[node].pipe.send((kind, value))

    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None:
        self._folder_writer.keep(run_dir, node, kind, value)

    def remove(self, node: int) -> None:
        self._health.forget(node)
        if process := self._nodes.get(node):
            process.dead = True
            process.pool.process.kill()
            process.pool.process.join()

    def end(self, on_news: Callable[[News], object]) -> None:
        """Tell every node to exit, and kill those that take too long."""
        nodes, wakeup = list(self._nodes.values()), self._wakeup
        for node_id in self._nodes:
            self.tell(node_id, "exit")
        ending = Stopwatch()
        living = {node.pool.process.sentinel: node for node in nodes if not node.dead}
        pipes: dict[Any, _Process] = {node.pipe: node for node in nodes if not node.dead}
        closed_at: dict[int, float] = {}
        while living and not wakeup.at_once:
            events = wait([wakeup, *living, *pipes], GRACE_S / 10)
            for ready in events:
                if ready is wakeup:
                    wakeup.clear()
                elif isinstance(ready, int):
                    if living[ready].pipe not in events or living[ready].pipe not in pipes:
                        del living[ready]
                elif news := self._hear(pipes[ready]):  # a node cannot exit until its large result is read
                    on_news(news)
                else:
                    del pipes[ready]
            now = ending.elapsed_s
            for sentinel, node in list(living.items()):
                activity = node.activity
                if activity.closing and now < activity.grace_s:
                    closed_at[sentinel] = now
                elif now - closed_at.get(sentinel, 0) > GRACE_S:
                    del living[sentinel]
        for node in nodes:
            if node.pool.process.is_alive():
                node.pool.process.kill()
        for node in nodes:
            _release(node)

    def _start(self, order: Order) -> None:
        """Start the order's nodes. This must run off the main thread: see `Starter.start`."""
        launch, mark = self._launch, self._starter.orphan_cleanup.mark.run
        for node_id in order.options:
            if self._wakeup.signum is not None:
                return
            own = order._replace(options={node_id: order.options[node_id]})
            spec = NodeSpec(launch, node_id, own, self._starter.folder, mark, self._token, self._job, self._environ)
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                pool = self._starter.start(ControlPipe(theirs, launch.heartbeat_timeout), run_node, spec)
            lost, self._nodes[node_id] = self._nodes.get(node_id), _Process(spec, ours, pool)
            if lost is not None:
                _release(lost)
            self._starter.orphan_cleanup.watch_process(pool.process.pid, spec.activity_file)

    def _hear(self, node: _Process) -> News | None:
        try:
            kind, value = node.pipe.recv()
        except (EOFError, OSError):
            return None
        if kind == "folder":
            value = hold_folder(value)
        elif kind == "listening":
            node.listens = True
            self._health.watch(node.spec.node_id, node.pool.process.pid, node.spec.activity_file)
            if all(other.listens for other in self._nodes.values()):
                self._starter.unlink_semaphores()
        return node.news(kind, value)

    def _report_death(self, node: _Process) -> News:
        node.dead = True
        self._health.forget(node.spec.node_id)
        node.pool.process.join(GRACE_S)
        crash = node.spec.crash_file
        dump = crash.read_text(errors="replace") if crash.exists() else ""
        code, activity = node.pool.process.exitcode, node.activity
        return node.news(
            "died in env" if is_envs_doing(code or 0, activity) else "died", explain_death(code, activity, dump)
        )


def _release(node: _Process) -> None:
    node.pool.process.join()
    node.pool.process.close()
    node.pool.release()
    node.pipe.close()
