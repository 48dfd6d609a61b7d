"""Supervises the nodes that have joined a running job. Unlike the run's own nodes, they may leave at any time."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ding_like.errors import PeerLost, RunError
from ding_like.framework.parallel.hosts.remote import RemoteNodes
from ding_like.framework.parallel.launch.control_pipe import ANSWERED
from ding_like.framework.parallel.launch.node_group import News, Order
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.run.options import RunOptions
from ding_like.system.clock import Deadline
from ding_like.system.signal_wakeup import Wakeup

logger = logging.getLogger("ding_like")

_RESTART_S = 10.0
"""A guest that has lost the lead waits so long for the run to start again, before it is told to leave."""


class LeadInfo(NamedTuple):
    node: int
    address: str
    launcher: bytes
    roles: list[str]
    options: RunOptions
    is_local: bool


@dataclass(eq=False)
class _Party:
    """One launcher's nodes."""

    group: RemoteNodes
    lead_host: str | None
    """The address at which it has reached the first launcher, if that listens on every interface."""
    running: set[int] = field(default_factory=set)
    error: RunError | None = None
    leave_at: Deadline | None = None
    has_left: bool = False


class Guests:
    def __init__(self) -> None:
        self._parties: list[_Party] = []
        self._arrivals: deque[_Party] = deque()
        self._wakeup, self._ids = Wakeup(), itertools.count()
        self._lead: LeadInfo | None = None
        self._generation = 1

    @property
    def groups(self) -> list[RemoteNodes]:
        return [party.group for party in [*self._parties, *self._arrivals] if not party.has_left]

    @property
    def waitables(self) -> list[Any]:
        return [self._wakeup, *(it for party in self._parties for it in party.group.waitables)]

    def number_from(self, first: int) -> None:
        self._ids = itertools.count(first)

    def new_ids(self, count: int) -> list[int]:
        return [next(self._ids) for _ in range(count)]

    def add(self, group: RemoteNodes, lead_host: str | None = None) -> None:
        """Any thread may call this."""
        self._arrivals.append(_Party(group, lead_host))
        self._wakeup.set()

    def follow(self, lead: LeadInfo) -> None:
        """Start the guests' nodes, now and as they come."""
        self._lead = lead
        for party in self._parties:
            self._start(party)

    def pause(self) -> None:
        """End the guests' nodes, since the run starts again."""
        self._lead, self._generation = None, self._generation + 1
        for party in self._parties:
            party.running, party.error, party.leave_at = set(), None, None
            party.group.dismiss(at_once=False)

    def close(self) -> None:
        self._wakeup.close()

    def news(self, ready: Sequence[Any]) -> Iterator[News]:
        """Handle the guests' messages, and yield those for the run: logs, output, and that a node has "left"."""
        self._wakeup.clear()
        while self._arrivals:
            self._parties.append(party := self._arrivals.popleft())
            self._start(party)
        for party in list(self._parties):
            for news in party.group.news(ready):
                if news.kind in ("log", "status", "stdout", "stderr"):
                    yield news
                elif news.kind in ("signal", "second signal"):
                    yield from (self._remove(party, node, "has left.") for node in sorted(party.running))
                    party.error, party.leave_at = None, Deadline(0)
                elif news.generation == self._generation and news.node in party.running:
                    yield from self._hear(party, news)
            if party.leave_at and party.leave_at.passed and not party.has_left:
                party.has_left = True
                party.group.conclude(party.error)
            if party.group.is_gone:
                self._parties.remove(party)

    def _start(self, party: _Party) -> None:
        if (lead := self._lead) is None or party.has_left or party.running:
            return
        group, roles = party.group, [lead.roles, [Role.COLLECTOR.value]]
        options = replace(lead.options, party_size=len(group.ids), roles=roles, nodes=2, speaks=False, profile=False)
        party.running = set(group.ids)
        for node in group.ids:
            # To a guest the run is a mesh of itself and the lead, which it enters as a replacement would.
            identity = launch_id(lead.launcher, self._generation)
            group.start(Order(identity, [lead.node, node], "mesh", {node: options}, group.host))

    def _hear(self, party: _Party, news: News) -> Iterator[News]:
        group, node, lead = party.group, news.node, self._lead
        if news.kind == "listening" and lead is not None:
            port = lead.address.rpartition(":")[2]
            address = f"tcp://{party.lead_host}:{port}" if party.lead_host and lead.is_local else lead.address
            group.tell(node, "folder", None)
            group.tell(node, "answer", {lead.node: address})
        elif news.kind in ANSWERED:
            group.tell(node, "answer")
        elif news.kind in ("died", "died in env", "vanished", "failed", "interrupted"):
            is_cut_off = news.kind == "failed" and news.value.kind is PeerLost
            what = {"failed": getattr(news.value, "message", ""), "interrupted": "has left."}.get(news.kind, news.value)
            what = f"failed: {what.removeprefix('failed: ')}" if news.kind == "failed" else what
            if news.kind != "interrupted":
                party.error = party.error or RunError(f"node {node} {what}")
            yield self._remove(party, node, None if is_cut_off else what)
            if not party.running:
                party.leave_at = Deadline(_RESTART_S * is_cut_off)

    def _remove(self, party: _Party, node: int, what: str | None) -> News:
        party.running.discard(node)
        party.group.tell(node, "exit")
        if what:
            logger.warning("The guest node %d%s %s", node, party.group.where, what)
        return News(node, self._generation, "left")
