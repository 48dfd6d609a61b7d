"""A section's side of the exchange: it turns a ticket into a reply.

A ticket holds `due` (which of the section's middleware run), `ctx` (the fields that they read) and `unchanged`
(the snapshots that the node has from earlier tickets). A reply holds `ctx` (the fields written), `logged`, `finish`
and `states`, so the lead always has every role's state as of the replies that it has taken.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ding_like.framework.context import Context
from ding_like.framework.field_guards import section_view
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.held_snapshots import HeldSnapshots
from ding_like.framework.scope import Measurements, Scope, running_scope
from ding_like.framework.states import Stateful
from ding_like.run.options import current_options

Message = dict[str, Any]


class SectionWorker:
    def __init__(self, plan: Plan, section: Section, node: int, ctx: Context) -> None:
        self._scope = Scope(self._log, seat=Seat(section.nodes.index(node), len(section.nodes)), section=section.role)
        self._scope.on_lead = node == plan.lead_node
        limits = running_scope.get(Scope()).node_limits
        self._scope.role_limits = [limits[other] for other in section.nodes if other != node and other in limits]
        self._section = section
        self._view = section_view(ctx, plan.fields, section.writes)
        self._initial = read_fields(ctx, ["total_step", *plan.ticket_fields(section.steps)])
        self._snapshots = HeldSnapshots()
        self._logged: list[Measurements] = []
        options = current_options()
        self._is_guest = options.party_size > 0
        self._stateful = Stateful(section.steps if plan.saves or options.retries or options.elastic else ())

    def set_up(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self._scope.lifetimes)
        if not self._is_guest:  # a guest learns its seat from `restore`
            self._set_up()

    def restore(self, message: Message) -> None:
        """Load the states in the message. If it has a seat, first set the middleware up again for that."""
        if "seat" in message:
            scope = self._scope
            self._in_scope(scope.lifetimes.close)
            scope.seat, scope.role_limits, scope.idle = Seat(*message["seat"]), message["limits"], False
            scope.is_reseated = True
            self._set_up()
        if message["has_replied"]:  # then the lead has what `setup` logs
            self._logged = []
        self._in_scope(self._stateful.load, message["restore"])

    def _set_up(self) -> None:
        self._in_scope(self._scope.lifetimes.set_up, self._section.steps, self._view(dict(self._initial)))

    def serve(self, ticket: Message) -> Message:
        fields = ticket["ctx"] if self._scope.on_lead else self._snapshots.put_back(ticket["ctx"], ticket["unchanged"])
        self._in_scope(self._run_chain, [] if self._scope.idle else ticket["due"], self._view(fields))
        logged, self._logged = self._logged, []
        steps = self._section.steps
        written = {name: fields[name] for index in ticket["due"] for name in steps[index].writes if name in fields}
        return {"ctx": written, "logged": logged, "finish": self._scope.finish, "states": self._states}

    def _log(self, values: Measurements) -> None:
        self._logged.append(values)

    def _run_chain(self, due: list[int], ctx: Any) -> None:
        self._scope.ctx = ctx
        with self._scope.chain as chain:
            for index in due:
                chain.start(self._section.steps[index], ctx)
        self._states = self._stateful.changes()

    def _in_scope(self, fn: Callable[..., None], *args: Any) -> None:
        token = running_scope.set(self._scope)
        try:
            fn(*args)
        finally:
            running_scope.reset(token)


def read_fields(ctx: Context, names: list[str]) -> dict[str, Any]:
    """Return the named fields. Unset fields are left out, so that reading them fails."""
    return {name: getattr(ctx, name) for name in names if hasattr(ctx, name)}
