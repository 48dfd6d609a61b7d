"""Middleware made of other middleware: `task.serial`, `task.parallel`, `task.wrap` and `task.void`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.call_chain import CallChain, Lifetimes, Threads, call
from ding_like.framework.parallel.roles import Role
from ding_like.framework.states import Stateful
from ding_like.framework.tags import Lock, Middleware, Step, is_tagged, tag


def void(ctx: Any) -> None:
    """A placeholder that `task.use` skips."""


class Wrapped:
    """A middleware to call from inside another. The call returns a function that runs its half after `yield`."""

    def __init__(self, fn: Middleware, lock: Lock | None, forward: Callable[[Step, Any], Callable[[], object]]) -> None:
        self.fn, self.lock, self._forward = fn, lock, forward
        self._step = as_step(fn, lock)
        self.__name__ = self._step.name

    def __call__(self, ctx: Any = None) -> Callable[[], object]:
        return self._forward(self._step, ctx)


class Joined:
    """Combines several middleware into one. They run in order, or concurrently if `threads` is given."""

    def __init__(
        self, fns: Sequence[Middleware], threads: Callable[[int], AbstractContextManager[Threads]] | None = None
    ) -> None:
        self.parts = [
            step for fn in fns for step in (as_steps(fn) if threads is None else [as_step(fn)] * (fn is not void))
        ]
        self.threads = threads
        self.__name__ = f"{'serial' if threads is None else 'parallel'}({', '.join(part.name for part in self.parts)})"
        self.lag = max((part.lag for part in self.parts), default=0)
        self._lifetimes = Lifetimes()
        if any(part.hook("state_dict") or part.holds for part in self.parts):
            self.state_dict = lambda: Stateful(self.parts).dump()
            self.load_state_dict = lambda states: Stateful(self.parts).load(states)

    def __call__(self, ctx: Any) -> Iterator[None]:
        side_by_side = nullcontext() if self.threads is None else self.threads(max(len(self.parts), 1))
        with side_by_side as threads, CallChain(threads) as chain:
            for part in self.parts:
                if part.due is None or call(part, part.due, ctx):
                    chain.start(part, ctx)
            chain.sync()
            yield

    def setup(self, ctx: Any) -> None:
        with Lifetimes() as lifetimes:
            lifetimes.set_up(self.parts, ctx)
            self._lifetimes = lifetimes.pop_all()

    def close(self) -> None:
        self._lifetimes.close()

    def as_one(self) -> Middleware:
        """Return this middleware, tagged with the combined tags of its parts."""
        for part in self.parts:
            if (part.due and (part.role or self.threads)) or part.hook("due_at_end") or hasattr(part.fn, "run_config"):
                raise PipelineError(
                    f"{part.name} needs a place of its own in the plan, so it cannot be a part of {self.__name__}. "
                    "Pass it to task.use by itself."
                )
        roles = {part.role for part in self.parts}
        if is_tagged(self) or (None in roles and roles <= {None, Role.LEARNER}) or not roles:
            return self
        if len(roles) > 1:
            held = ", ".join(f"{part.name}: {part.role or 'untagged'}" for part in self.parts)
            raise PipelineError(f"{self.__name__} runs on one node, so its parts need one role, but they have {held}")
        reads: set[str] = set()
        writes: set[str] = set()
        for part in self.parts:
            reads |= part.reads - (writes if self.threads is None else set())
            writes |= part.writes
        return tag(self.parts[0].role or "", reads, writes)(self)


def as_steps(fn: Middleware, lock: Lock | None = None) -> list[Step]:
    """The plan's entries for `fn`. Parts that run in order each get their own, and so keep their tags and hooks."""
    if fn is void:
        return []
    if isinstance(fn, Joined) and fn.threads is None and lock is None and not is_tagged(fn):
        return fn.parts
    return [as_step(fn, lock)]


def as_step(fn: Middleware, lock: Lock | None = None) -> Step:
    if isinstance(fn, Wrapped) and not is_tagged(fn):
        return as_step(fn.fn, lock or fn.lock)
    return Step(fn.as_one() if isinstance(fn, Joined) else fn, lock)
