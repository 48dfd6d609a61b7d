"""Supervises one attempt at a run: watches the nodes on all hosts, and recovers or ends with the first failure."""

import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from ding_like.errors import NodeError, PeerLost
from ding_like.framework.parallel.hosts.guests import Guests, LeadInfo
from ding_like.framework.parallel.hosts.meeting import listed, saying
from ding_like.framework.parallel.hosts.remote import RemoteNodes
from ding_like.framework.parallel.launch.control_pipe import ANSWERED, Joined
from ding_like.framework.parallel.launch.exit_reports import Failure, name_node, too_late
from ding_like.framework.parallel.launch.health import Stalls, Vitals
from ding_like.framework.parallel.launch.local_nodes import LocalNodes
from ding_like.framework.parallel.launch.node_group import News, NodeGroup, Order
from ding_like.framework.parallel.launch.recovery import Losses
from ding_like.framework.parallel.launch.settings import NEVER_S, Launch, beat_period
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.run.logs import stamped
from ding_like.run.options import RunOptions
from ding_like.system.clock import Deadline
from ding_like.system.env_calls import MOST_RESTARTS, REMEDY
from ding_like.system.interrupts import STOPPING
from ding_like.system.signal_wakeup import SignalWakeup, wait
from ding_like.system.terminal import clear_line

logger = logging.getLogger("ding_like")

_CAUSE_S = 1.0
"""How long the supervisor waits, after a lost link, for a report of what broke the link."""


class _Restart(Exception):
    """Raised to end every node and start the run again."""


@dataclass
class Run:
    """The state that lasts from one attempt at a run to the next."""

    launch: Launch
    members: list[int]
    options: RunOptions
    losses: Losses
    guests: Guests
    on_call: Callable[[Any], object] | None = None
    folder: tuple[int, str] | None = None
    """The node that owns the run folder, and the folder's path on that node's host."""
    env_restarts: int = 0


@dataclass(eq=False)
class _Node:
    id: int
    group: NodeGroup
    generation: int
    roles: list[str] = field(default_factory=list)
    address: str | None = None
    introduced: bool = False
    """True once the node has been given the other nodes' addresses."""
    attached: bool = False
    joined: Joined | None = None
    vitals: Vitals | None = None
    end: str | None = None

    def __str__(self) -> str:
        return name_node(self.id, self.roles) + self.group.where

    @property
    def is_arriving(self) -> bool:
        """True if the node is a replacement that the lead has not yet admitted."""
        return self.generation > 0 and self.joined is None

    def tell(self, kind: str, value: Any = None) -> None:
        self.group.tell(self.id, kind, value)

    def remove(self) -> None:
        self.end = "died"
        self.group.remove(self.id)


class Supervisor:
    def __init__(
        self, run: Run, local_nodes: LocalNodes | None, remote: Sequence[RemoteNodes], wakeup: SignalWakeup
    ) -> None:
        self.results: dict[int, bytes] = {}
        self._run, self._launch, self._wakeup = run, run.launch, wakeup
        self._local_nodes, self._remote = local_nodes, remote
        # The local group comes last, because starting it blocks.
        self._groups: list[NodeGroup] = [*remote, *filter(None, [local_nodes])]
        groups = {node: group for group in self._groups for node in group.ids}
        self._nodes = {node: _Node(node, groups[node], 0) for node in run.members}
        self._id, self._generation = secrets.token_bytes(12), 0
        self._since_loss = 0
        """The first generation that was started for the last loss."""
        self._profiles: dict[int, str] = {}
        self._resumable, self._is_first_call, self._ended = True, True, False
        self._stalls = Stalls(run.launch.heartbeat_timeout)
        self._verdict: tuple[Deadline, _Node, NodeError] | None = None
        """A node that has lost a link. It counts as lost at the deadline, unless another cause is reported first."""

    def run(self) -> bool:
        """Run one attempt. Return False if the run must be started again."""
        status, again = "failed", False
        try:
            start_by = Deadline(self._launch.start_timeout)
            self._start(list(self._nodes.values()), self._run.options)
            with self._wakeup.abandonable():
                self._watch(start_by)
            status = "interrupted" if self._wakeup.at_once else ""
        except _Restart:
            status, again = "", True
            self._run.guests.pause()
        finally:
            self._end()
            if status := "interrupted" if again and self._wakeup.signum is not None else status:
                self._keep(0, "mark", status)
        for _, table in sorted({} if again else self._profiles.items()):
            print(table, file=sys.stderr)
        return not again

    def _start(self, nodes: Sequence[_Node], options: RunOptions) -> None:
        run, generation = self._run, self._generation
        self._generation += 1
        self._nodes |= {node.id: _Node(node.id, node.group, generation, node.roles) for node in nodes}
        for group in self._groups:
            if own := {
                node: replace(
                    options, restarts=run.losses.of_node[node], speaks=(node, generation) == (run.members[0], 0)
                )
                for node in (node.id for node in nodes if node.group is group)
            }:
                group.start(Order(launch_id(self._id, generation), run.members, self._launch.topology, own, group.host))

    def _news(self, timeout: float) -> Iterator[News]:
        guests, own = self._run.guests, [it for group in self._groups for it in group.waitables]
        ready = wait([self._wakeup, *own, *guests.waitables], timeout)
        self._wakeup.clear()
        for news in guests.news(ready):
            if not self._pass_on(news):
                for node in self._running():
                    node.tell("left", news.node)
        for group in self._groups:
            yield from group.news(ready)

    def _watch(self, start_by: Deadline) -> None:
        """Handle the nodes' messages until every `main` has ended. Raise the first failure."""
        interrupted, period_s = False, beat_period(self._launch.heartbeat_timeout)
        while not self._wakeup.at_once and ((running := self._running()) or self._verdict):
            if self._wakeup.signum is not None and not interrupted:
                interrupted = True
                clear_line()
                logger.warning(STOPPING)
                for node in running:
                    node.tell("interrupt")
            for news in self._news(period_s if running else 0):
                node = self._nodes[news.node]
                if not self._pass_on(news) and node.end != "died" and node.generation == news.generation:
                    self._hear(node, news.kind, news.value)
            self._check_deadlines(start_by)

    def _running(self) -> list[_Node]:
        return [node for node in self._nodes.values() if node.end is None]

    def _check_deadlines(self, start_by: Deadline) -> None:
        if self._verdict and (self._verdict[0].passed or not self._running()):
            self._lose(*self._verdict[1:])
        if not self._wakeup.started and start_by.passed:
            late = next(node for node in self._nodes.values() if node.address is None)
            raise too_late(str(late), self._launch.start_timeout)
        self._stalls.report({node.id: node.vitals for node in self._running() if node.vitals})

    def _pass_on(self, news: News) -> bool:
        """Handle logs, output and signals, which count even if their node is gone. Return False for any other news."""
        match news.kind:
            case "log" | "status":
                self._keep(news.node, news.kind, news.value)
            case "stdout" | "stderr":
                print(news.value, end="", file=getattr(sys, news.kind), flush=True)
            case "signal":
                self._wakeup.note(news.value)
            case "second signal":
                self._wakeup.at_once = True
            case _:
                return False
        return True

    def _hear(self, node: _Node, kind: str, value: Any) -> None:
        match kind:
            case "activity":
                node.vitals = value
            case "died" | "died in env" | "vanished":
                node.end = "died"
                self._keep(node.id, "log", stamped(f"{node} {value}"))
                if kind == "died in env":
                    self._isolate_envs(node, NodeError(f"{node} {value}"))
                self._lose(node, NodeError(f"{node} {value}"), vanished=kind == "vanished")
            case "listening":
                node.address = value
                self._introduce()
            case "attached":
                node.attached = True
                if all(other.attached for other in self._nodes.values()):
                    for other in self._nodes.values():
                        other.tell("answer")
            case "joined":
                node.joined, node.roles = value, value.roles
                self._run.options.tagged = True
                if value.all_roles and node.address:
                    is_local = node.group is self._local_nodes
                    self._run.guests.follow(
                        LeadInfo(node.id, node.address, self._id, value.all_roles, self._run.options, is_local)
                    )
            case "running":
                (self._resumable, self._is_first_call), self._ended = value, False
            case "ended":
                self._ended = True
                for other in self._nodes.values():
                    if other.is_arriving:  # the run ended before this replacement joined
                        other.remove()
            case "profile":
                self._profiles[node.id] = value
            case "folder":
                self._run.folder = node.id, value
                for other in self._nodes.values():
                    self._tell_folder(other)
            case "call":
                assert self._run.on_call is not None
                node.tell("answer", self._run.on_call(value))
            case "returned":
                node.end, self.results[node.id] = kind, value
            case "interrupted":
                node.end = kind
                self._wakeup.note(value)
            case "failed":
                self._fail(node, value)
        if kind in ANSWERED:
            node.tell("answer")

    def _introduce(self) -> None:
        addresses = {node.id: node.address for node in self._nodes.values()}
        if all(addresses.values()):
            self._wakeup.started = True
            for node in self._nodes.values():
                if not node.introduced:
                    node.introduced = True
                    self._tell_folder(node)
                    node.tell("answer", addresses)

    def _tell_folder(self, node: _Node) -> None:
        """Tell a node the run folder's path. Another launcher's node gets None: it may see another file system."""
        if self._run.folder is not None:
            owner, path = self._run.folder
            node.tell("folder", path if node.group is self._nodes[owner].group else None)

    def _keep(self, node: int, kind: str, value: Any) -> None:
        if self._run.folder is not None:
            owner, path = self._run.folder
            self._nodes[owner].group.keep(path, node, kind, value)

    def _fail(self, node: _Node, failure: Failure) -> None:
        node.end = "failed"
        if failure.kind is PeerLost:
            self._verdict = self._verdict or (Deadline(_CAUSE_S), node, NodeError(failure.message))
        elif failure.kind is NodeError:
            self._lose(node, NodeError(f"{node} {failure.message}"))
        else:
            raise failure.kind(f"{node}: {failure.message}" if node.group.where else failure.message)

    def _isolate_envs(self, node: _Node, error: NodeError) -> None:
        """An env has taken its node down. Without --auto-recover, which can replace the node, restart the run."""
        run = self._run
        run.options.isolate_envs = True
        can_go_on = self._resumable and not self._ended and self._wakeup.signum is None
        if can_go_on and run.options.tagged and not run.options.retries and run.env_restarts < MOST_RESTARTS:
            run.env_restarts += 1
            run.losses.of_node[node.id] += 1
            clear_line()
            logger.warning("%s\n%s (retry %d of %d).", error, REMEDY, run.env_restarts, MOST_RESTARTS)
            self._restart()

    def _restart(self) -> NoReturn:
        if (folder := self._run.folder) is not None:
            self._run.options.run_dir, self._run.options.resume = folder[1], True
        raise _Restart

    def _lose(self, node: _Node, error: NodeError, vanished: bool = False) -> None:
        """Replace a lost node, restart the run, or raise `error`. `vanished` means that its launcher is lost too."""
        clear_line()
        run, options = self._run, self._run.options
        others = [other for other in self._nodes.values() if other is not node]
        if not (options.retries and options.tagged) or self._wakeup.signum is not None:
            raise error
        spare = node.generation > 0 or (node.joined is not None and node.joined.replaceable)
        if self._ended:
            if node.end != "died":
                raise error
            if not spare:
                run.folder = None  # so that the finished run is not marked as failed
                raise NodeError(f"{error}\nThe run had finished and was saved, but main had not returned.")
            logger.warning("%s\nThe run had already ended.", error)
        elif vanished and not node.group.renewable:
            raise NodeError(f"{error}\n--auto-recover cannot start a launcher. Start them all again, with --resume.")
        elif (
            spare
            and self._is_first_call
            and self._verdict is None
            and all((it.joined or it.generation) and not it.end for it in others)
        ):
            # A lost host, or a lack of memory, takes many nodes at once, and that is one loss.
            is_sequel = node.generation < self._since_loss and any(other.is_arriving for other in others)
            self._since_loss = self._since_loss if is_sequel else self._generation
            run.losses.count(node.id, error, "It is replaced, and the run goes on", is_sequel)
            # Replacements that are still joining would dial the lost node for ever, so they are replaced too.
            lost = [node, *(other for other in others if other.is_arriving and other.introduced)]
            for each in lost:
                each.remove()
            self._start(lost, replace(options, roles=[each.roles for each in self._nodes.values()]))
        elif self._resumable:
            run.losses.count(node.id, error, "The run goes on from its last checkpoint")
            self._restart()
        else:
            raise NodeError(f"{error}\n--auto-recover cannot resume a run without a CkptSaver, nor a second task.")

    def _end(self) -> None:
        for group in self._remote:
            group.dismiss(self._wakeup.at_once)
        if self._local_nodes is not None:
            self._local_nodes.end(self._pass_on)
            self._groups.remove(self._local_nodes)
        if self._busy():
            with saying(lambda: f"the launchers of {listed(self._busy())} to end."), self._wakeup.abandonable():
                while self._busy() and not self._wakeup.at_once:
                    for news in self._news(NEVER_S):  # this ends: a stuck or silent launcher is reported as lost
                        if not self._pass_on(news) and news.kind == "vanished":
                            logger.warning("%s %s", self._nodes[news.node], news.value)

    def _busy(self) -> list[str]:
        return [f"node {group.ids[0]}{group.where}" for group in self._remote if group.is_busy]
