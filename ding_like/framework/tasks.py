"""The task: a list of middleware, and the calls that build and run it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from ding_like.errors import PipelineError, UsageError
from ding_like.framework.context import Context, Field, Merge, fields_of
from ding_like.framework.events import Events, Payload
from ding_like.framework.execution import Execution
from ding_like.framework.interrupts import Interrupts
from ding_like.framework.parallel import Parallel
from ding_like.framework.parallel.router import current_router
from ding_like.framework.plan import FINISH, Plan
from ding_like.framework.roles import Seat
from ding_like.framework.scope import Scope, as_measurements, running_scope
from ding_like.framework.tags import Middleware, Role, Step
from ding_like.run.options import current_options
from ding_like.run.record import Record

_STOPPED = "task stopped"


class PlanShown(BaseException):
    """Ends `main` at `task.run()` when only the plan was asked for."""


class Task:
    """Runs middleware in a loop. `task` is the instance that scripts share."""

    role = Role

    def __init__(self) -> None:
        self.router = Parallel()
        self._events: Events | None = None
        self._execution: Execution | None = None
        self._starts = 0
        self._reset(Context())

    def _reset(self, ctx: Context) -> None:
        self._ctx = ctx
        self._steps: list[Step] = []
        self._declared: dict[str, Field] = {}
        self._scope = Scope()
        self._record = Record()
        router = current_router()
        self._interrupts = Interrupts(None if router is None else lambda: router.failure)
        self._walked = self._tell_peers = False
        self._limit = math.inf
        self._peers_reached: list[float | None] = []

    def __reduce__(self) -> Any:
        # A function sent to the nodes by value must find each node's own `task` in its globals.
        return "task" if self is task else (Task, ())

    def start(self, *, ctx: Context | None = None) -> Self:
        """Begin a new pipeline. Use it in a `with` statement, which calls `stop()`."""
        if self.running:
            raise PipelineError("task.start() was called while the task runs. A nested pipeline needs its own Task().")
        if ctx is not None and not isinstance(ctx, Context):
            raise PipelineError(f"ctx must be a Context instance, such as OnlineRLContext(), not {ctx!r}")
        self.stop()
        self._reset(Context() if ctx is None else ctx)
        self._starts += 1
        if self.router.is_active:
            self.on(f"{_STOPPED} {self._starts}", self._peer_stopped)
        return self

    def stop(self) -> None:
        """End the events. An untagged pipeline's run ends on the other nodes too."""
        events, self._events = self._events, None
        if events is not None:
            events.close()
            if self._tell_peers:
                reached = None if self._scope.finish else self._limit
                events.emit(f"{_STOPPED} {self._starts}", ((reached,), {}), local=False, remote=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._tell_peers &= kind is None  # after an error the launcher ends them, with the cause
        self.stop()
        if kind is None:
            self._interrupts.check()

    def use(self, fn: Middleware) -> Self:
        """Append a middleware."""
        self._refuse_while_running("use")
        self._steps.append(Step(fn))
        return self

    def field(self, name: str, default: Any = None, keep: bool = False, merge: Merge = None) -> Self:
        """Declare a context field.

        `keep` carries it across iterations. `merge` joins the values of a section's nodes: "sum" adds up their
        increments, "list" lists them in node order, and a function gets that list. Without it the first one counts.
        """
        self._refuse_while_running("field")
        if not isinstance(name, str) or not name.isidentifier() or name[0] == "_" or hasattr(Context, name):
            raise PipelineError(f"{name!r} cannot name a field. Choose an identifier that Context does not use itself.")
        if name == FINISH:
            raise PipelineError(f"{FINISH!r} cannot name a field: in a tag it stands for task.finish")
        if not (merge in (None, "sum", "list") or callable(merge)):
            raise PipelineError(f"the field {name!r} has merge={merge!r}. Use 'sum', 'list', a function or None.")
        self._declared[name] = field = Field(default, keep, merge or self.ctx._merges.get(name))
        setattr(self.ctx, name, field.fresh())
        if keep:
            self.ctx.keep(name)
        return self

    def run(self, max_step: float | None = None) -> dict[str, Any] | None:
        """Check the plan and loop until `finish` is set or `max_step` iterations are done.

        Returns the run's summary on the lead, and None on other nodes.
        """
        self._refuse_while_running("run")
        if not self._steps:
            raise PipelineError("the task has no middleware. Add some with task.use(...) before task.run().")
        options, router = current_options(), current_router()
        workers = options.plan_workers or (router.size if router else 1)
        plan = Plan(self._steps, fields_of(self.ctx, self._declared), workers, options.roles)
        if options.plan_workers:
            raise PlanShown(plan.describe())

        self._limit = math.inf if max_step is None else max_step
        self._tell_peers = not plan.tagged
        self._execution = Execution(plan, self._ctx, self._declared, self._scope, self._record, self._interrupts)
        try:
            self._heed_peers()
            return self._execution.run(self._limit, self._walked)
        finally:
            self._ctx, self._walked, self._execution = self._execution.ctx, True, None

    @property
    def ctx(self) -> Any:
        """The lead's context of the present iteration, or of the last one."""
        return execution.ctx if (execution := self._execution) else self._ctx

    @property
    def running(self) -> bool:
        return self._execution is not None

    @property
    def finish(self) -> bool:
        """Set it to end the run after this iteration. From a section it travels in the reply."""
        return running_scope.get(self._scope).finish

    @finish.setter
    def finish(self, value: bool) -> None:
        running_scope.get(self._scope).finish = bool(value)

    @property
    def seat(self) -> Seat:
        """The calling middleware's place among the nodes of its role: `rank`, `size` and `share(total)`."""
        return running_scope.get(self._scope).seat

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a row of numbers to the run's metrics, from any role."""
        running_scope.get(self._scope).log(as_measurements(values))

    def emit(self, event: str, *args: Any, only_remote: bool = False, only_local: bool = False, **kwargs: Any) -> None:
        """Call the event's listeners, on this node and on the others."""
        if only_remote and only_local:
            raise UsageError(f"the event {event!r} is both only_remote and only_local, so it would reach nobody")
        self._bus().emit(event, (args, kwargs), local=not only_remote, remote=not only_local)

    def on(self, event: str, fn: Callable[..., Any]) -> None:
        """Listen for an event. Listeners run on another thread, and an exception in one ends the run."""
        self._bus().on(event, fn)

    def once(self, event: str, fn: Callable[..., Any]) -> None:
        self._bus().on(event, fn, once=True)

    def off(self, event: str, fn: Callable[..., Any] | None = None) -> None:
        """Remove `fn`, or every listener, from the events that match a glob."""
        self._bus().off(event, fn)

    def wait_for(self, event: str, timeout: float = math.inf, ignore_timeout_exception: bool = True) -> Payload | None:
        """The next such event's `(args, kwargs)`. None after `timeout` seconds, or once the run is ending."""
        bus = self._bus()
        with self._interrupts.abandonable():
            payload = bus.wait_for(event, timeout)
        self._interrupts.check()
        if payload is None and not ignore_timeout_exception:
            why = "before the run ended" if bus.ended else f"within {timeout} s"
            raise TimeoutError(f"no event {event!r} came {why}")
        return payload

    def _bus(self) -> Events:
        if self._events is None:
            self._events = Events(current_router(), self._interrupts.fail)
        return self._events

    def _peer_stopped(self, reached: float | None) -> None:
        self._peers_reached.append(reached)
        self._heed_peers()

    def _heed_peers(self) -> None:
        """A peer's stop ends this node's run, unless both are bound for the same `max_step`."""
        if self.running and self._events and self._peers_reached:
            if any(reached is None or reached < self._limit for reached in self._peers_reached):
                self._scope.finish = True
            if self._scope.finish or len(self._peers_reached) == self.router.size - 1:
                self._events.end_waits()

    def _refuse_while_running(self, call: str) -> None:
        if self.running:
            raise PipelineError(f"task.{call}() was called while the task runs, but the plan is fixed by then")


task = Task()
