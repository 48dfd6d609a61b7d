"""When one node leaves its untagged task, the others' tasks finish too."""

import math
from functools import partial

from ding_like.framework.parallel.events.emitter import Events
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.scope import Scope


class Stops:
    _ended = 0
    """How many tasks this process has ended without error. Nodes use the count to match up successive tasks."""

    def __init__(self, router: Router, scope: Scope, task_events: Events) -> None:
        self._router, self._scope, self._task_events = router, scope, task_events
        self._events, self._name = Events("stop"), str(Stops._ended)
        self._reached: dict[int, float | None] = {}
        self._limit: float | None = None
        self._running = self._tagged = False
        router.on_return = None
        self._events.on(self._name, self._peer_stopped)

    def run_begins(self, max_step: float, tagged: bool) -> None:
        self._limit, self._tagged, self._running = max_step, tagged, True
        self._heed()

    def run_ends(self) -> None:
        self._running = False

    def close(self, tell: bool) -> None:
        """With `tell`, notify the other nodes now that this task has ended, and otherwise only if `main` returns.

        After an error, the launcher ends the other nodes and reports the cause.
        """
        self._events.close(drain=False)
        Stops._ended += tell
        if not self._tagged:
            reached = None if not tell or self._scope.finish or self._limit == math.inf else self._limit
            notice = partial(self._events.emit, self._name, (self._router.node_id, reached), {}, False, True)
            if tell:
                notice()
            else:
                self._router.on_return = notice

    def _peer_stopped(self, node: int, reached: float | None) -> None:
        self._reached[node] = reached
        self._heed()

    def _heed(self) -> None:
        if self._tagged or not self._reached:
            return
        # Nodes with the same `max_step` each run until they reach it.
        limit = self._limit if self._running and self._limit is not None else -math.inf
        ends = any(reached is None or reached < limit for reached in self._reached.values())
        if ends:
            self._scope.finish = True
        if (ends and self._running) or self._reached.keys() >= set(self._router.peers):
            self._task_events.end_waits()
