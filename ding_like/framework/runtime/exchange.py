"""The lead's side of one section: it issues tickets and takes replies.

When a reply is taken depends on the plan alone, never on when it arrives. That is why the result is the same at any
number of workers.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ding_like.errors import PayloadError
from ding_like.framework.context import Context, clock_of
from ding_like.framework.parallel.transport.router import Away, Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.section import Message, SectionWorker, read_fields
from ding_like.framework.states import Stateful, States
from ding_like.system.interrupts import Interrupts
from ding_like.values.packing import Snapshot, clone

TICKETS = "ticket"


def replies(section: Section) -> str:
    return f"reply/{section.role}"


@dataclass
class Ticket:
    fields: dict[str, Any]
    clock: dict[str, Any]
    answers: dict[int, Message]
    again: Message | None
    """A whole copy, for a node that replaces a lost one."""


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
        self._remote = [node for node in section.nodes if node != plan.lead_node]
        self._open: deque[Ticket] = deque()
        self._snapshots: dict[str, Snapshot] = {}
        self._ticket_fields: dict[tuple[int, ...], list[str]] = {}
        self._copies = any(getattr(step.fn, "needs_copies", True) or step.run is not step.fn for step in section.steps)
        """Whether a local section's messages are copied. Not needed if it neither keeps nor changes their values."""
        self._runs_ahead = False
        self._finished = False

    def visit(self, ctx: Context, due: Sequence[int]) -> None:
        """Send the section this iteration's ticket, and take the replies that its lag makes due."""
        if not self.section.awaited:
            before = self._take_earlier(self._lag, ctx)
            if not self._finished:
                self._issue(before, due)
            return
        always = [index for index in due if self.section.steps[index].due is None]
        if self._lag and always and not self._runs_ahead:
            # Readers expect a reply in every iteration, including the first, so send `lag` extra tickets at the start.
            self._runs_ahead = True
            for _ in range(self._lag):
                self._issue(ctx, always)
        self._issue(ctx, due)
        self._take_down_to(self._lag, ctx)

    def settle(self, ctx: Context) -> None:
        """Take the replies that nothing reads. Taking others early would change the result."""
        if not self.section.awaited:
            self._take_down_to(0, ctx)

    def conclude(self, ctx: Context, due: Sequence[int]) -> None:
        """After the last iteration, close the open tickets and then run the middleware in `due`."""
        while self._runs_ahead and self._open:  # these tickets were for iterations that will not run
            self._receive()
        before = self._take_earlier(0, ctx)
        if due:
            self._issue(before, due)
            self._take_down_to(0, ctx)

    def restore(self, saved: Sequence[States]) -> None:
        nodes = self.section.nodes
        for node, states in zip(
            nodes, Stateful(self.section.steps).deal(saved, len(nodes), self.section.role), strict=True
        ):
            self.states[node] = states
            if node in self._remote:
                self._send(node, {"role": self.section.role, "restore": states})
            elif self._local is not None:
                self._local.restore(clone(states))

    def reissue(self, node: int) -> None:
        """Send a replacement node the lost node's last state and its unanswered tickets."""
        if node in self._remote:
            states = dict(self.states[node])
            for ticket in self._open:
                states |= ticket.answers.get(node, {}).get("states", {})
            self._send(node, {"role": self.section.role, "restore": states})
            for ticket in self._open:
                if node not in ticket.answers:
                    self._send(node, ticket.again)
            self._snapshots.clear()

    def _take_earlier(self, count: int, ctx: Context) -> Context:
        """Take replies until at most `count` tickets are open, and return the context for the next ticket.

        That context includes results of earlier iterations only for kept fields.
        """
        before = copy.copy(ctx)
        self._take_down_to(count, ctx)
        vars(before).update({name: value for name, value in vars(ctx).items() if name in ctx._kept})
        return before

    def _issue(self, ctx: Context, due: Sequence[int]) -> None:
        key = tuple(due)
        if key not in self._ticket_fields:
            self._ticket_fields[key] = ["total_step", *self._plan.ticket_fields(self.section.steps[i] for i in due)]
        fields = read_fields(ctx, self._ticket_fields[key])
        changed, unchanged = {}, []
        for name, value in fields.items():
            if type(value) is Snapshot:
                if self._snapshots.get(name) is value:
                    unchanged.append(name)
                    continue
                self._snapshots[name] = value
            elif self._plan.fields[name].merge == "sum":
                # the base for the nodes' increments, copied since an array may change meanwhile
                fields[name] = clone(value)
            changed[name] = value
        message = {"role": self.section.role, "due": due, "ctx": changed, "unchanged": unchanged}
        for node in self._remote:
            self._send(node, message)
        answers, again = {}, None
        if self._local is not None:
            with self._interrupts.abandonable():
                reply = self._local.serve(carry(self.section, "ticket", clone, message) if self._copies else message)
            answers[self._plan.lead_node] = carry(self.section, "reply", clone, reply) if self._copies else reply
        if self._remote and self._router is not None and self._router.replaceable:
            again = {**message, "ctx": clone(fields), "unchanged": []}
        self._open.append(Ticket(fields, clock_of(ctx), answers, again))

    def _send(self, node: int, message: Message | None) -> None:
        assert self._router is not None
        carry(self.section, "ticket", self._router.send, node, TICKETS, message)

    def _take_down_to(self, count: int, ctx: Context) -> None:
        while len(self._open) > count:
            ticket = self._receive()
            answers = [ticket.answers[node] for node in self.section.nodes]
            written = {}
            for name in sorted({name for answer in answers for name in answer["ctx"]}):
                values = [answer["ctx"][name] for answer in answers if name in answer["ctx"]]
                written[name] = self._plan.fields[name].merged(
                    values, ticket.fields.get(name), getattr(ctx, name, None)
                )
            vars(ctx).update(written)
            for node, answer in ticket.answers.items():
                self.states[node] |= answer["states"]
            self._finished = any(answer["finish"] for answer in answers)
            # A late evaluation is logged at the step of the weights that it evaluated.
            clock = {name: int(written.get(name, then)) for name, then in ticket.clock.items()}
            logged = [values for answer in answers for values in answer["logged"]]
            self._deliver(Delivery(ticket.fields, written, clock, logged, self._finished))

    def _receive(self) -> Ticket:
        """The oldest ticket, with all its answers."""
        answers = self._open[0].answers
        for node in self._remote:
            assert self._router is not None
            with self._interrupts.abandonable():
                while node not in answers:
                    try:
                        answers[node] = self._router.receive(node, replies(self.section), self._awaited)
                    except Away:
                        self._admit(node)
        return self._open.popleft()


def carry(section: Section, what: str, send: Callable[..., Any], *args: Any) -> Any:
    """Send a ticket or a reply. If a value cannot be serialised, the error names the section."""
    try:
        return send(*args)
    except PayloadError as error:
        names = ", ".join(step.name for step in section.steps)
        raise PayloadError(f"the {what} of the {section.role} ({names}) cannot be sent: {error}") from None
