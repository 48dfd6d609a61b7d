"""What `task.finish`, `task.log` and `task.seat` refer to: the lead, or the section that is running.

A section has a scope of its own in one process too, so what it does reaches the lead only through its reply.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

from ding_like.errors import PipelineError, UsageError
from ding_like.framework.call_chain import CallChain, Lifetimes
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.plan import Plan
from ding_like.run.folder import RunFolder
from ding_like.run.record import Record

Measurements = dict[str, int | float]
_ALONE = Seat()


class CoreLimits(TypedDict):
    """What bounds a node's use of the processor."""

    host: str
    cores: list[int]
    """The cores in the node's CPU affinity."""
    quotas: dict[str, float]
    """In cores, for each cgroup that it is in and that has a quota."""


class Lead(Protocol):
    """The interface that middleware on the lead get as `task.lead`."""

    plan: Plan
    ctx: Any
    record: Record
    summary: dict[str, Any]
    earlier_config: Any
    call_number: int

    @property
    def folder(self) -> RunFolder: ...
    def held(self, kind: type[Any]) -> list[Any]: ...
    def open_tickets(self, middleware: object) -> list[dict[str, Any]]: ...
    def settle(self) -> None: ...
    def state(self) -> dict[str, Any]: ...


def _refuse_log(values: Measurements) -> None:
    raise PipelineError("task.log works while the task runs. Call it from a middleware or its setup().")


@dataclass
class Scope:
    log: Callable[[Measurements], None] = _refuse_log
    finish: bool = False
    seat: Seat = _ALONE
    section: str | None = None
    """The role of the section that is running, if one is."""
    on_lead: bool = True
    idle: bool = False
    is_reseated: bool = False
    """True once the section has been set up again, since its role has gained or lost nodes."""
    lead: Lead | None = None
    """Set only for middleware that run on the lead."""
    chain: CallChain = field(default_factory=CallChain)
    """The current iteration's call chain, whose context is `ctx`. `task.forward` and `task.wrap` add to it."""
    ctx: Any = None
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    node_limits: dict[int, CoreLimits] = field(default_factory=dict)
    """In the task's scope: the limits of the run's nodes, by id."""
    role_limits: list[CoreLimits] = field(default_factory=list)
    """In a section's scope: the limits of the section's other nodes."""

    def release(self) -> None:
        """Drop the references to a run that has ended."""
        self.log, self.lead, self.ctx = _refuse_log, None, None


running_scope: ContextVar[Scope] = ContextVar("running_scope")


def as_measurements(values: Mapping[str, Any]) -> Measurements:
    if not isinstance(values, Mapping):
        raise UsageError(f"task.log takes a dict of names and numbers, not a {type(values).__name__}")
    row = {}
    for name, value in values.items():
        if type(value) is not float and type(value) is not int:
            try:
                value = value.item() if hasattr(value, "item") else value
            except (ValueError, RuntimeError):
                raise UsageError(f"task.log takes one number for each name, but {name!r} holds several") from None
        if type(name) is not str or not isinstance(value, int | float):
            raise UsageError(f"task.log takes names and numbers, but got {name!r}: {value!r}")
        row[name] = value
    return row
