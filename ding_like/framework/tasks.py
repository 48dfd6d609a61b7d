"""The task: a list of middleware, and the calls that build and run it."""

import fnmatch
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from ding_like.errors import PipelineError, UsageError
from ding_like.framework.call_chain import CallChain, Threads
from ding_like.framework.compose import Joined, Wrapped, as_step, as_steps, void
from ding_like.framework.context import Context, Field, Merge, declare, fields_of, renewed
from ding_like.framework.parallel import Parallel
from ding_like.framework.parallel.events.bus import Payload
from ding_like.framework.parallel.events.emitter import Events
from ding_like.framework.parallel.launch.settings import as_list
from ding_like.framework.parallel.roles import Role, Seat, roles_before_the_plan
from ding_like.framework.parallel.transport.router import current_router
from ding_like.framework.plan import Plan
from ding_like.framework.runtime.execution import Execution
from ding_like.framework.runtime.long_waits import reporting_hangs
from ding_like.framework.runtime.untagged_stops import Stops
from ding_like.framework.scope import Lead, Scope, as_measurements, running_scope
from ding_like.framework.tags import Lock, Middleware, Step, Wrapper
from ding_like.run.options import current_options
from ding_like.run.record import Record
from ding_like.system.interrupts import Interrupts

logger = logging.getLogger("ding_like")


class PlanShown(BaseException):
    """Ends `main` at `task.run()` when only the plan was asked for."""


class Task:
    """Runs middleware in a loop. `task` is the instance that scripts share."""

    role = Role

    def __init__(self) -> None:
        self.router = Parallel()
        self._open: ExitStack | None = None
        self._execution: Execution | None = None
        self._reset(Context(), ())

    def _reset(self, ctx: Context, labels: Iterable[str]) -> None:
        self._ctx, self._labels = ctx, set(labels)
        self._steps: list[Step] = []
        self._wrappers: list[Wrapper] = []
        self._declared: dict[str, Field] = {}
        self._added_roles: list[str] = []
        self._plan: Plan | None = None
        self._calls = 0
        self._scope, self._record, self._lock = Scope(), Record(), threading.RLock()
        router = current_router()
        self._interrupts = Interrupts(None if router is None else lambda: router.failure)
        self._events: Events | None = None
        self._stops: Stops | None = None
        self._threads: Threads | None = None

    def __reduce__(self) -> Any:
        # A function sent to the nodes by value must find each node's own `task` in its globals.
        return "task" if self is task else (Task, ())

    def start(
        self,
        async_mode: bool = False,
        n_async_workers: int = 3,
        ctx: Context | None = None,
        labels: Iterable[str] | None = None,
    ) -> Self:
        """Begin a new pipeline. Use it in a `with` statement, which calls `stop()`.

        With `async_mode`, each middleware of an iteration goes to a pool of `n_async_workers` threads.
        """
        if self.running:
            raise PipelineError("task.start() was called while the task runs. A nested pipeline needs its own Task().")
        if isinstance(async_mode, Context) or not isinstance(ctx, Context | None):
            raise PipelineError("pass a Context instance by name, as in task.start(ctx=OnlineRLContext())")
        if type(n_async_workers) is not int or n_async_workers < 1:
            raise PipelineError(f"n_async_workers is a whole number from 1, not {n_async_workers!r}")
        self._close(orderly=False)
        self._reset(Context() if ctx is None else ctx, [*as_list(labels), *["async"] * bool(async_mode)])
        self._open = ExitStack()
        if router := current_router():
            self._stops = Stops(router, self._scope, self._bus())
        if async_mode:
            self._threads = self._open.enter_context(self._side_by_side(n_async_workers))
            self._scope.chain = CallChain(self._threads)
        return self

    def stop(self) -> None:
        """Remove the listeners, and finish the other nodes' untagged tasks. During a run, end that run."""
        if self.running:
            self.finish = True
        else:
            self._close(orderly=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._steps and self._plan is None:
            logger.warning("The task was given middleware, but task.run() was never called.")
        self._close(orderly=kind is None)

    def use(self, fn: Middleware, lock: bool | Lock = False) -> Self:
        """Append a middleware. It holds `lock`, or with True the task's own lock, while it runs."""
        self._refuse_while_running("use")
        steps = as_steps(fn, self._lock_for(lock))
        # as separate steps, the parts of a `serial` would run concurrently
        if self._threads is not None and len(steps) > 1:
            steps = [as_step(fn)]
        self._steps += [step.wrapped(self._wrappers) for step in steps]
        return self

    def use_wrapper(self, wrapper: Wrapper) -> Self:
        """Decorate every middleware, those that are there and those to come."""
        self._refuse_while_running("use_wrapper")
        self._wrappers.append(wrapper)
        self._steps = [step.wrapped([wrapper]) for step in self._steps]
        return self

    def field(self, name: str, default: Any = None, keep: bool = False, merge: Merge = None) -> Self:
        """Declare a context field.

        `keep` carries it across iterations. `merge` joins the values of a section's nodes: "sum" adds up their
        increments, "list" lists them in node order, and a function gets that list. Without it the first one counts.
        """
        self._refuse_while_running("field")
        self._declared[name] = declare(self._ctx, name, Field(default, keep, merge))
        return self

    def void(self) -> Middleware:
        """A placeholder that `use` skips."""
        return void

    def serial(self, *fns: Middleware) -> Middleware:
        """Several middleware as one, in order."""
        return Joined(fns)

    def parallel(self, *fns: Middleware) -> Middleware:
        """Several middleware as one, each on a thread."""
        return Joined(fns, self._side_by_side)

    def wrap(self, fn: Middleware, lock: bool | Lock = False) -> Wrapped:
        """Make a middleware callable inside another. Calling it returns a function that runs the part after `yield`."""
        return Wrapped(fn, self._lock_for(lock), lambda step, ctx: self._forward(step, ctx, at_once=True))

    def run(self, max_step: float | None = None) -> dict[str, Any] | None:
        """Check the plan and loop until `finish` is set or `max_step` iterations are done.

        Returns the run's summary on the lead, and None on other nodes.
        """
        self._refuse_while_running("run")
        if not self._steps:
            raise PipelineError("the task has no middleware. Add some with task.use(...) before task.run().")
        options, router, limit = current_options(), current_router(), math.inf if max_step is None else max_step
        nodes = router.members if router else range(options.plan_workers or 1)
        plan = Plan(self._steps, fields_of(self._ctx, self._declared), nodes, options.roles)
        if plan.tagged and self._threads is not None:
            raise PipelineError(
                "async_mode runs middleware in no fixed order, so it is for untagged pipelines. Use a `lag`."
            )
        if options.plan_workers:
            raise PlanShown(plan.describe())

        execution = Execution(plan, self._ctx, self._declared, self._scope, self._record, self._interrupts)
        try:
            self._execution = execution
            if self._stops:
                self._stops.run_begins(limit, plan.tagged)
            with reporting_hangs():
                return execution.run(limit, self._calls, self._added_roles)
        finally:
            self._ctx, self._plan, self._execution = execution.ctx, execution.plan, None
            self._calls += 1
            if self._stops:
                self._stops.run_ends()

    def forward(self, fn: Middleware, ctx: Any = None) -> Callable[[], object]:
        """Run a middleware up to its `yield`. `backward()`, or the function returned, runs its rest."""
        return self._forward(as_step(fn), ctx, at_once=self._threads is None)

    def backward(self) -> Self:
        """Resume the middleware that have yielded, last first."""
        self._here.chain.unwind()
        return self

    def sync(self) -> Self:
        """Wait for the middleware that `async_mode` has running."""
        self._here.chain.sync()
        return self

    def renew(self) -> Self:
        """Begin the next iteration's context."""
        self._refuse_while_running("renew")
        self._ctx = renewed(self.sync()._ctx, self._declared)
        return self

    @property
    def ctx(self) -> Any:
        """The lead's context of the present iteration, or of the last one."""
        return execution.ctx if (execution := self._execution) else self._ctx

    @property
    def running(self) -> bool:
        """Whether `run()` is in progress."""
        return self._execution is not None

    @property
    def finish(self) -> bool:
        """Set it to end the run after this iteration. From a section it travels in the reply."""
        return self._here.finish

    @finish.setter
    def finish(self, value: bool) -> None:
        self._here.finish = bool(value)
        if value and self._events is not None:
            self._events.wake()

    @property
    def seat(self) -> Seat:
        """The calling middleware's place among the nodes of its role: `rank`, `size` and `share(total)`."""
        return self._here.seat

    @property
    def on_lead(self) -> bool:
        """Whether the calling middleware runs in the lead's process."""
        return self._here.on_lead

    def stay_idle(self) -> None:
        """Say in `setup` that this node's share of the work is empty. Its section then runs nothing on this node."""
        self._here.idle = True

    @property
    def lead(self) -> Lead:
        """The run as a whole, for a middleware that runs on the lead."""
        if (lead := self._here.lead) is None:
            raise PipelineError(
                "a middleware that uses the run's files runs on the lead, so it cannot take another role"
            )
        return lead

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a row of numbers to the run's metrics, from any role."""
        self._here.log(as_measurements(values))

    @property
    def roles(self) -> set[str]:
        """This node's roles. One process holds every role."""
        router, plan = current_router(), execution.plan if (execution := self._execution) else self._plan
        if router is None or (len(router.members) == 1 and not self._added_roles):
            return {*Role, *self._added_roles, *(step.role for step in self._steps if step.role)}
        rank = router.members.index(router.node_id)
        if plan is not None and plan.tagged:
            return {*plan.node_roles[rank], *self._added_roles}
        return roles_before_the_plan(rank, len(router.members), current_options().roles, self._added_roles)

    def add_role(self, role: Role | str) -> None:
        """Claim a role for this node. Unless `--roles` is given, the nodes' claims replace the default layout."""
        self._refuse_while_running("add_role")
        self._added_roles.append(str(role))

    def has_role(self, role: Role | str) -> bool:
        """Whether this node has the role. Always true in a single process."""
        return not self.router.is_active or role in self.roles

    @property
    def labels(self) -> set[str]:
        """`standalone`, or `distributed` and `node.<id>`; `async`; and those of the launcher and of `start`."""
        place = {"distributed", f"node.{self.router.node_id}"} if self.router.is_active else {"standalone"}
        self._labels |= place | self.router.labels
        return self._labels

    def match_labels(self, patterns: Iterable[str] | str) -> bool:
        """Whether any label matches any of the globs."""
        return any(fnmatch.filter(self.labels, pattern) for pattern in as_list(patterns))

    def emit(
        self, event: str, /, *args: Any, only_remote: bool = False, only_local: bool = False, **kwargs: Any
    ) -> None:
        """Call the event's listeners, on this node and on the others, with a copy of the arguments as they are now.

        With `only_local` they get the arguments themselves.
        """
        if only_remote and only_local:
            raise UsageError(f"the event {event!r} is both only_remote and only_local, so it would reach nobody")
        self._bus().emit(event, args, kwargs, local=not only_remote, remote=not only_local)

    def on(self, event: str, fn: Callable[..., Any]) -> None:
        """Listen for an event. Listeners run on another thread, and an exception in one ends the run."""
        self._bus().on(event, fn)

    def once(self, event: str, fn: Callable[..., Any]) -> None:
        """Listen as `on` does, but only for the event's next occurrence."""
        self._bus().on(event, fn, once=True)

    def off(self, event: str, fn: Callable[..., Any] | None = None) -> None:
        """Remove `fn`, or every listener, from the events that match a glob."""
        self._bus().off(event, fn)

    def wait_for(self, event: str, timeout: float = math.inf, ignore_timeout_exception: bool = True) -> Payload | None:
        """The next such event's `(args, kwargs)`. None after `timeout` seconds, or once the run is ending."""
        events = self._bus()
        if (payload := events.wait_for(event, timeout)) is not None:
            return payload
        self._interrupts.check()
        if (router := current_router()) and router.failure:
            raise router.failure
        if not ignore_timeout_exception:
            raise TimeoutError(
                f"no event {event!r} came {'before the run ended' if events.ended else f'in {timeout} s'}"
            )
        return None

    @property
    def _here(self) -> Scope:
        return running_scope.get(self._scope)

    def _bus(self) -> Events:
        if self._events is None:
            self._events = Events("task", self._listener_failed, self._interrupts.abandonable)
        return self._events

    def _listener_failed(self, error: BaseException) -> None:
        self._interrupts.fail(error)
        self._scope.finish = True  # for a middleware that waits in a loop of its own

    def _close(self, orderly: bool) -> None:
        with ExitStack() as closing:
            closing.callback(setattr, self._scope, "finish", True)
            if self._stops is not None:
                closing.push(lambda kind, *_, stops=self._stops: stops.close(tell=orderly and kind is None))
            if orderly:
                closing.callback(self._interrupts.check)
            closing.enter_context(self._scope.lifetimes)
            closing.enter_context(self._open or ExitStack())
            if self._events is not None:
                closing.callback(self._events.close, drain=orderly)
            closing.callback(vars(self).update, _events=None, _stops=None, _open=None, _threads=None)
            if orderly:
                self._scope.chain.sync()

    def _forward(self, step: Step, ctx: Any, at_once: bool) -> Callable[[], object]:
        scope = self._here
        ctx = (scope.ctx or self.ctx) if ctx is None else ctx
        scope.lifetimes.set_up([step], ctx)
        if at_once or self.running:
            return scope.chain.run(step.wrapped(self._wrappers), ctx)
        scope.chain.start(step.wrapped(self._wrappers), ctx)
        return self.backward

    @contextmanager
    def _side_by_side(self, count: int) -> Iterator[Threads]:
        with ThreadPoolExecutor(count, "ding_like-middleware") as pool:
            yield Threads(pool, self._interrupts.abandonable, self._bus().ending_waits, self._bus().keep_own)

    def _lock_for(self, lock: bool | Lock) -> Lock | None:
        if isinstance(lock, bool):
            return self._lock if lock else None
        if not hasattr(lock, "__enter__"):
            raise PipelineError(f"lock takes True or a lock object, not {lock!r}")
        return lock

    def _refuse_while_running(self, call: str) -> None:
        if self.running:
            raise PipelineError(f"task.{call}() cannot be called while the task runs")


task = Task()
