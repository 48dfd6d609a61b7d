"""A launcher that has joined another's run. It starts and ends its own nodes as the supervisor orders."""

import logging
import math
import signal
from contextlib import ExitStack
from typing import Any

from ding_like.errors import DingLikeError, RunError
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.launch.exit_reports import Failure
from ding_like.framework.parallel.launch.folder_writer import FolderWriter
from ding_like.framework.parallel.launch.local_nodes import LocalNodes
from ding_like.framework.parallel.launch.node_group import News, Order
from ding_like.framework.parallel.launch.settings import Launch, beat_period
from ding_like.framework.parallel.transport.introductions import generation_of
from ding_like.system.activity import CLOSING_GRACE_S, GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.interrupts import STOPPING
from ding_like.system.signal_wakeup import SignalWakeup, wait

logger = logging.getLogger("ding_like")


class Agent:
    def __init__(self, launch: Launch, job: bytes, token: bytes, connection: LauncherConnection, name: str) -> None:
        """`name` is what messages call the first launcher."""
        self._launch, self._job, self._token, self._connection, self._name = launch, job, token, connection, name
        self._results: dict[int, bytes] = {}
        self._local_nodes: LocalNodes | None = None
        self._cleanup, self._over = ExitStack(), False

    def serve(self, first: Order | None = None, hears_signals: bool = True) -> dict[int, bytes]:
        """Follow orders until the run is over, and end as the supervisor did. Return this launcher's nodes' results."""
        with ExitStack() as signals, ExitStack() as closing:
            closing.callback(self._connection.close)
            # Starting and ending its nodes are the longest that an agent goes without reading its orders.
            self._connection.promise_to_take(self._launch.start_timeout + CLOSING_GRACE_S)
            try:
                self._wakeup = wakeup = SignalWakeup()
                wakeup.started = True  # only the supervisor knows whether a main has begun
                if hears_signals:
                    signals.enter_context(wakeup.armed())
                self._folder_writer = FolderWriter(wakeup)
                closing.callback(self._folder_writer.close)
                closing.callback(self._end)
                if first is not None:
                    self._start(first)
                self._relay()
            except Exception as error:
                if not self._over:  # report before the nodes end, or their exits would look like the cause
                    self._connection.give_up(f"it failed with {type(error).__name__}: {error}".rstrip("."))
                raise
        if wakeup.signum is not None:
            signal.raise_signal(wakeup.signum)  # pass the signal to its previous handler
        return self._results

    def _relay(self) -> None:
        wakeup, told, leave_by = self._wakeup, False, Deadline(math.inf)
        while not self._over:
            if wakeup.signum is not None and not told:
                told = True
                self._report(News(self._launch.ids[0], 0, "signal", wakeup.signum))
                with wakeup.abandonable():
                    logger.warning(STOPPING)
            if wakeup.at_once and wakeup.signum is not None and leave_by.seconds == math.inf:
                leave_by = Deadline(GRACE_S)  # time for the supervisor to mark the run, if it still answers
                self._report(News(self._launch.ids[0], 0, "second signal", wakeup.signum))
            if leave_by.passed:
                return
            watched = [wakeup, self._connection, *(self._local_nodes.waitables if self._local_nodes else ())]
            ready = wait(watched, min(leave_by.left_s, beat_period(self._launch.heartbeat_timeout)))
            wakeup.clear()
            for news in self._local_nodes.news(ready) if self._local_nodes else ():
                self._report(news)
            for kind, value in self._connection.take():
                if not self._over:
                    self._obey(kind, value)

    def _obey(self, kind: str, value: Any) -> None:
        match kind:
            case "start":
                self._start(value)
            case "tell" if self._local_nodes:
                self._local_nodes.tell(*value)
            case "remove" if self._local_nodes:
                self._local_nodes.remove(value)
            case "keep":
                self._folder_writer.keep(*value)
            case "end":
                self._end(at_once=value)
                self._folder_writer.flush(at_once=value)  # now, since Ray ends the actor soon after
                self._connection.send("done")
            case "over":
                self._over, (error, signum) = True, value
                if error is not None:
                    raise error
                if signum is not None:
                    self._wakeup.note(signum)
            case "lost":
                raise RunError(f"{self._name} is lost: {value}.")

    def _start(self, order: Order) -> None:
        options = {node: self._launch.options.under(given) for node, given in order.options.items()}
        try:
            self._local_nodes = self._local_nodes or LocalNodes(
                self._launch, self._job, self._token, self._wakeup, self._cleanup
            )
            self._local_nodes.start(order._replace(options=options))
        except DingLikeError as error:
            self._report(
                News(next(iter(options)), generation_of(order.identity), "failed", Failure(RunError, str(error)))
            )

    def _report(self, news: News) -> None:
        if news.kind == "returned":
            self._results[news.node], news = news.value, news._replace(value=b"")
        self._connection.send("news", news)

    def _end(self, at_once: bool = False) -> None:
        local_nodes, self._local_nodes, wakeup = self._local_nodes, None, self._wakeup
        with self._cleanup:
            if local_nodes is not None:
                wakeup.at_once, before = wakeup.at_once or at_once, wakeup.at_once
                local_nodes.end(self._report)
                wakeup.at_once = before if at_once else wakeup.at_once
