"""The lead's side of one section: it issues tickets and takes replies.

When a reply is taken depends on the plan alone, never on when it arrives. That is why the result is the same at any
number of workers.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ding_like.errors import PayloadError
from ding_like.framework.context import Context, counters_of
from ding_like.framework.parallel.transport.router import Away, Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.held_snapshots import HeldSnapshots
from ding_like.framework.runtime.section import Message, SectionWorker, read_fields
from ding_like.framework.scope import running_scope
from ding_like.framework.states import Stateful, States, apply_changes
from ding_like.system.interrupts import Interrupts
from ding_like.values.packing import clone

TICKETS = "ticket"


def replies(section: Section) -> str:
    return f"reply/{section.role}"


@dataclass
class Ticket:
    due: Sequence[int]
    fields: dict[str, Any]
    clock: dict[str, Any]
    answers: dict[int, Message] = field(default_factory=dict)


@dataclass
class Delivery:
    """A ticket and its nodes' merged replies."""

    sent: dict[str, Any]
    written: dict[str, Any]
    clock: dict[str, Any]
    logged: list[dict[str, Any]]
    finish: bool


class Exchange:
    def __init__(
        self,
        plan: Plan,
        section: Section,
        local: SectionWorker | None,
        router: Router | None,
        interrupts: Interrupts,
        deliver: Callable[[Delivery], None],
        admit: Callable[[int], None],
    ) -> None:
        self.section = section
        self.states: dict[int, States] = {node: {} for node in section.nodes}
        """Each node's middleware states, as of the last reply that the lead took."""
        self._plan, self._local, self._router = plan, local, router
        self._interrupts, self._deliver, self._admit = interrupts, deliver, admit
        self._lag, self._awaited = section.lag, f"the {section.role}'s reply"
        self._set_nodes(section.nodes)
        self.has_replied = False
        self._deals = 0
        self._behind: set[int] = set()
        """The nodes that have yet to confirm the latest deal. Their replies until then are for the one before."""
        self._open: deque[Ticket] = deque()
        self._snapshots = HeldSnapshots()
        self._ticket_fields: dict[tuple[int, ...], list[str]] = {}
        self._copies = any(getattr(step.fn, "needs_copies", True) or step.run is not step.fn for step in section.steps)
        """Whether a local section's messages are copied. Not needed if it neither keeps nor changes their values."""
        always = [index for index, step in enumerate(section.steps) if step.due is None]
        self._ahead = always if section.awaited and self._lag else []
        """The middleware that run ahead: their readers expect a reply in every iteration, including the first."""
        self._finished = False
        self.unfinished: Sequence[int] | None = None
        """The middleware that were due in a visit which has not returned."""
        self._issued = 0
        """The number of tickets that this visit has issued."""

    def open_tickets(self, middleware: object, ctx: Context) -> list[dict[str, Any]]:
        tickets = [*self._open, *[Ticket(self.unfinished or (), vars(ctx), {})] * (not self._issued)]
        return [it.fields for it in tickets if any(self.section.steps[index].fn is middleware for index in it.due)]

    def visit(self, ctx: Context, due: Sequence[int]) -> None:
        """Send the section this iteration's ticket, and take the replies that its lag makes due."""
        self.unfinished, self._issued = due, 0
        if self.section.awaited:
            self._issue(ctx, [*[self._ahead] * (self._lag - len(self._open)), due] if self._ahead else [due])
            self._take_down_to(self._lag, ctx)
        else:
            before = self._take_earlier(self._lag, ctx)
            if not self._finished:
                self._issue(before, [due])
        self.unfinished = None

    def fetch_states(self, ctx: Context) -> None:
        self._issue(ctx, [[]])
        self._take_down_to(0, ctx)

    def finish_visit(self, ctx: Context) -> None:
        """After a resume, do the rest of the visit that an interrupt cut short."""
        if not self._issued:
            self.visit(ctx, self.unfinished or ())
        elif self.section.awaited:
            self._take_down_to(self._lag, ctx)
        self.unfinished = None

    def undo_visit(self) -> None:
        for _ in range(self._issued if self.unfinished else 0):
            self._open.pop()
        self.unfinished = None

    def settle(self, ctx: Context) -> None:
        """Take the replies that nothing reads. Taking others early would change the result."""
        if not self.section.awaited:
            self._take_down_to(0, ctx)

    def conclude(self, ctx: Context, due: Sequence[int]) -> None:
        """After the last iteration, close the open tickets and then run the middleware in `due`."""
        if self._ahead:  # its tickets are for iterations that will not run, unless the run is resumed
            if self._open:
                self._await_answers(self._open[-1])
            if not due:
                return
            while self._open:
                self._keep_states(self._open.popleft())
        before = self._take_earlier(0, ctx)
        if due:
            self._issue(before, [due])
            self._take_down_to(0, ctx)

    def progress(self) -> dict[str, Any]:
        """What a checkpoint holds beside `states`."""
        return {
            "has_replied": self.has_replied,
            "steps": [step.name for step in self.section.steps],
            "open": [[ticket.due, ticket.fields, ticket.clock] for ticket in self._open],
            "finished": self._finished,
            "unfinished": self.unfinished,
            "issued": self._issued,
        }

    def restore(self, saved: Sequence[States], progress: dict[str, Any] | None) -> None:
        """Deal the saved states out to the nodes, and open the saved tickets. `send_open` sends those."""
        self.has_replied = progress is None or progress["has_replied"]
        self._hand_out(Stateful(self.section.steps).deal(saved, len(self.nodes), self.section.role))
        if progress and progress["steps"] == [step.name for step in self.section.steps]:
            self._finished, self.unfinished, self._issued = (
                progress[it] for it in ("finished", "unfinished", "issued")
            )
            # Under a lower lag, the surplus replies would all be taken in one iteration.
            most = self._lag + bool(self.unfinished and self._issued) if self.section.awaited else None
            self._open.extend(Ticket(*ticket) for ticket in progress["open"][:most])

    def dealt_states(self, count: int) -> list[States]:
        """The present states, divided among `count` nodes. It raises if a middleware's state cannot be divided."""
        return Stateful(self.section.steps).deal(list(self.states.values()), count, self.section.role)

    def deal_again(self, nodes: Sequence[int]) -> None:
        """Go on with these nodes, from the last reply that was taken. They answer the open tickets anew."""
        states = self.dealt_states(len(nodes))
        self._set_nodes(nodes)
        self._deals += 1
        self._snapshots = HeldSnapshots()
        for ticket in self._open:
            ticket.answers.clear()
        self._hand_out(states)
        self.send_open()

    def send_open(self) -> None:
        for ticket in self._open:
            self._dispatch(ticket)

    def reissue(self, node: int) -> None:
        """Send a replacement node the lost node's last state and its unanswered tickets."""
        if node in self._remote:
            states = clone(self.states[node])
            for ticket in self._open:
                if node in ticket.answers:
                    apply_changes(states, clone(ticket.answers[node]["states"]))
            self._send_states(node, states)
            for ticket in self._open:
                if node not in ticket.answers:
                    self._send(
                        node, {"role": self.section.role, "due": ticket.due, "ctx": ticket.fields, "unchanged": []}
                    )
            self._snapshots = HeldSnapshots()

    def _set_nodes(self, nodes: Sequence[int]) -> None:
        self.nodes, self._remote = nodes, [node for node in nodes if node != self._plan.lead_node]

    def _hand_out(self, states: list[States]) -> None:
        self.states = dict(zip(self.nodes, states, strict=True))
        for node in self._remote:
            self._send_states(node, self.states[node])
        if self._local is not None:
            with self._interrupts.abandonable():
                self._local.restore(
                    clone(self._restore_message(self._plan.lead_node, self.states[self._plan.lead_node]))
                )

    def _send_states(self, node: int, states: States) -> None:
        if self._deals:
            self._behind.add(node)
        self._send(node, self._restore_message(node, states))

    def _restore_message(self, node: int, states: States) -> Message:
        message = {"role": self.section.role, "restore": states, "has_replied": self.has_replied}
        if not self._deals:
            return message
        limits = running_scope.get().node_limits
        others = [limits[other] for other in self.nodes if other != node and other in limits]
        return message | {"deal": self._deals, "seat": [self.nodes.index(node), len(self.nodes)], "limits": others}

    def _take_earlier(self, count: int, ctx: Context) -> Context:
        """Take replies until at most `count` tickets are open, and return the context for the next ticket.

        That context includes results of earlier iterations only for kept fields.
        """
        before = copy.copy(ctx)
        self._take_down_to(count, ctx)
        vars(before).update({name: value for name, value in vars(ctx).items() if name in ctx._kept})
        return before

    def _issue(self, ctx: Context, dues: list[Sequence[int]]) -> None:
        """Open all the tickets before sending any, so that an interrupt finds the visit either before or after this."""
        tickets = [Ticket(due, self._fields_for(ctx, due), counters_of(ctx)) for due in dues]
        self._open.extend(tickets)
        self._issued = len(tickets)
        for ticket in tickets:
            self._dispatch(ticket)

    def _fields_for(self, ctx: Context, due: Sequence[int]) -> dict[str, Any]:
        if (key := tuple(due)) not in self._ticket_fields:
            self._ticket_fields[key] = ["total_step", *self._plan.ticket_fields(self.section.steps[i] for i in due)]
        fields = read_fields(ctx, self._ticket_fields[key])
        if self._lag or not self.section.awaited:  # the lead goes on, and may change a value in place
            return {name: carry(self.section, "ticket", clone, {name: it})[name] for name, it in fields.items()}
        return fields

    def _dispatch(self, ticket: Ticket) -> None:
        message = {"role": self.section.role, "due": ticket.due, "ctx": dict(ticket.fields)}
        if self._remote:
            changed, unchanged = self._snapshots.leave_out(ticket.fields)
            for node in self._remote:
                self._send(node, message | {"ctx": changed, "unchanged": unchanged})
        if self._local is not None:
            with self._interrupts.abandonable():
                reply = self._local.serve(carry(self.section, "ticket", clone, message) if self._copies else message)
            ticket.answers[self._plan.lead_node] = carry(self.section, "reply", clone, reply) if self._copies else reply

    def _send(self, node: int, message: Message | None) -> None:
        assert self._router is not None
        carry(self.section, "ticket", self._router.send, node, TICKETS, message)

    def _take_down_to(self, count: int, ctx: Context) -> None:
        while len(self._open) > count:
            self._await_answers(self._open[0])
            ticket = self._open.popleft()
            answers, fields = [ticket.answers[node] for node in self.nodes], self._plan.fields
            by_name: dict[str, list[Any]] = {}
            for answer in answers:
                for name, value in answer["ctx"].items():
                    by_name.setdefault(name, []).append(value)
            written = {
                name: fields[name].merged(values, ticket.fields.get(name), getattr(ctx, name, None))
                for name, values in sorted(by_name.items())
            }
            vars(ctx).update(written)
            self._keep_states(ticket)
            self._finished = any(answer["finish"] for answer in answers)
            # A late evaluation is logged at the step of the weights that it evaluated.
            clock = {name: int(written.get(name, then)) for name, then in ticket.clock.items()}
            logged = [values for answer in answers for values in answer["logged"]]
            self._deliver(Delivery(ticket.fields, written, clock, logged, self._finished))

    def _keep_states(self, ticket: Ticket) -> None:
        self.has_replied = True
        for node, answer in ticket.answers.items():
            apply_changes(self.states[node], answer["states"])

    def _await_answers(self, ticket: Ticket) -> None:
        while len(ticket.answers) < len(self.nodes):  # a guest that leaves meanwhile changes both
            assert self._router is not None
            node = next(node for node in self._remote if node not in ticket.answers)
            try:
                with self._interrupts.abandonable():
                    reply = self._router.receive(node, replies(self.section), self._awaited)
            except Away:
                self._admit(node)
                continue
            if node not in self._behind:
                next(it for it in self._open if node not in it.answers).answers[node] = reply
            elif reply.get("deal") == self._deals:
                self._behind.remove(node)


def carry(section: Section, what: str, send: Callable[..., Any], *args: Any) -> Any:
    """Send a ticket or a reply. If a value cannot be serialised, the error names the section."""
    try:
        return send(*args)
    except PayloadError as error:
        names = ", ".join(step.name for step in section.steps)
        raise PayloadError(f"the {what} of the {section.role} ({names}) cannot be sent: {error}") from None
