"""A launcher that has joined another's run. It holds its own nodes, and does with them what the supervisor says."""

import logging
import math
import signal
from contextlib import ExitStack
from typing import Any

from ding_like.errors import DingLikeError, RunError
from ding_like.framework.activity import CLOSING_GRACE_S, GRACE_S
from ding_like.framework.clock import Deadline
from ding_like.framework.interrupts import STOPPING
from ding_like.framework.parallel.alarm import Alarm, wait
from ding_like.framework.parallel.crew import Crew
from ding_like.framework.parallel.greeting import generation_of
from ding_like.framework.parallel.hosts.trunk import Trunk
from ding_like.framework.parallel.keeper import Keeper
from ding_like.framework.parallel.launch import Launch, beat_period
from ding_like.framework.parallel.reports import Failure
from ding_like.framework.parallel.sites import News, Order

logger = logging.getLogger("ding_like")


class Agent:
    def __init__(self, launch: Launch, job: bytes, token: bytes, trunk: Trunk, name: str) -> None:
        """`name` is the first launcher's, for messages."""
        self._launch, self._job, self._token, self._trunk, self._name = launch, job, token, trunk, name
        self._results: dict[int, bytes] = {}
        self._crew: Crew | None = None
        self._cleanup, self._over = ExitStack(), False

    def serve(self, first: Order | None = None, hears_signals: bool = True) -> dict[int, bytes]:
        """Until the run is over, and then end as the supervisor did. Gives the results of its own nodes."""
        with ExitStack() as signals, ExitStack() as closing:
            closing.callback(self._trunk.close)
            # Starting its nodes and ending them are the longest things that it does.
            self._trunk.promise_to_take(self._launch.start_timeout + CLOSING_GRACE_S)
            try:
                self._alarm = alarm = Alarm()
                alarm.started = True  # only the supervisor knows
                if hears_signals:
                    signals.enter_context(alarm.armed())
                self._keeper = Keeper(alarm)
                closing.callback(self._keeper.close)
                closing.callback(self._end)
                if first is not None:
                    self._start(first)
                self._relay()
            except Exception as error:
                if not self._over:  # before its nodes are ended, or their news would pass for the cause
                    self._trunk.give_up(f"it failed with {type(error).__name__}: {error}".rstrip("."))
                raise
        if alarm.signum is not None:
            signal.raise_signal(alarm.signum)  # to whoever handled it before
        return self._results

    def _relay(self) -> None:
        alarm, told, leave_by = self._alarm, False, Deadline(math.inf)
        while not self._over:
            if alarm.signum is not None and not told:
                told = True
                self._report(News(self._launch.ids[0], 0, "signal", alarm.signum))
                with alarm.abandonable():
                    logger.warning(STOPPING)
            if alarm.at_once and alarm.signum is not None and leave_by.seconds == math.inf:
                leave_by = Deadline(GRACE_S)  # for the supervisor to mark the run, if it still answers
                self._report(News(self._launch.ids[0], 0, "second signal", alarm.signum))
            if leave_by.passed:
                return
            watched = [alarm, self._trunk, *(self._crew.waitables if self._crew else ())]
            ready = wait(watched, min(leave_by.left_s, beat_period(self._launch.heartbeat_timeout)))
            alarm.hush()
            for news in self._crew.news(ready) if self._crew else ():
                self._report(news)
            for kind, value in self._trunk.take():
                if not self._over:
                    self._obey(kind, value)

    def _obey(self, kind: str, value: Any) -> None:
        match kind:
            case "start":
                self._start(value)
            case "tell" if self._crew:
                self._crew.tell(*value)
            case "remove" if self._crew:
                self._crew.remove(value)
            case "keep":
                self._keeper.keep(*value)
            case "end":
                self._end(at_once=value)
                self._keeper.flush(at_once=value)  # Ray ends an actor soon after
                self._trunk.send("done")
            case "over":
                self._over, (error, signum) = True, value
                if error is not None:
                    raise error
                if signum is not None:
                    self._alarm.note(signum)
            case "lost":
                raise RunError(f"{self._name} is lost: {value}.")

    def _start(self, order: Order) -> None:
        options = {node: self._launch.options.under(given) for node, given in order.options.items()}
        try:
            self._crew = self._crew or Crew(self._launch, self._job, self._token, self._alarm, self._cleanup)
            self._crew.start(order._replace(options=options))
        except DingLikeError as error:
            self._report(
                News(next(iter(options)), generation_of(order.identity), "failed", Failure(RunError, str(error)))
            )

    def _report(self, news: News) -> None:
        if news.kind == "returned":
            self._results[news.node], news = news.value, news._replace(value=b"")
        self._trunk.send("news", news)

    def _end(self, at_once: bool = False) -> None:
        crew, self._crew, alarm = self._crew, None, self._alarm
        with self._cleanup:
            if crew is not None:
                alarm.at_once, before = alarm.at_once or at_once, alarm.at_once
                crew.end(self._report)
                alarm.at_once = before if at_once else alarm.at_once
