"""What a middleware says of itself: its role, its fields and its optional hooks."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from ding_like.errors import PipelineError
from ding_like.framework.parallel.roles import Role
from ding_like.system.activity import label

Middleware = Callable[[Any], Any]
Wrapper = Callable[[Middleware], Middleware]
Lock = AbstractContextManager[Any]
_Target = TypeVar("_Target", bound=Callable[..., Any])
_TAG = "__ding_like_tag__"


@dataclass(frozen=True)
class _Tag:
    role: str | None = None
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


def tag(role: Role | str, reads: Iterable[str] = (), writes: Iterable[str] = ()) -> Callable[[_Target], _Target]:
    """Give a function, class or instance its role, and declare the context fields that it reads and writes."""
    if not isinstance(role, str) or not role:
        raise PipelineError(f"tag needs a role, as in @tag(Role.LEARNER) or @tag('my_role'), but got {role!r}")
    if role not in set(Role) and role.strip().lower() in set(Role):
        raise PipelineError(f"the role {role!r} would be a new one. Write Role.{role.strip().upper()}.")
    found = _Tag(str(role), _names(reads), _names(writes))

    def decorate(target: Any) -> Any:
        if inspect.ismethod(target) or inspect.isbuiltin(target):  # these take no attributes
            target = functools.partial(target)
        setattr(target, _TAG, found)
        return target

    return decorate


def is_tagged(fn: Middleware) -> bool:
    return hasattr(fn, _TAG)


def _names(fields: Iterable[str]) -> frozenset[str]:
    names = frozenset([fields] if isinstance(fields, str) else fields)
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise PipelineError(f"a tag lists field names, and {name!r} is none. Write reads=['a', 'b'].")
    return names


def held_by(fn: Middleware) -> list[Any]:
    return list(holds) if isinstance(holds := getattr(fn, "holds", ()), list | tuple) else []


class Step:
    """One middleware in a pipeline."""

    def __init__(self, fn: Middleware, lock: Lock | None = None) -> None:
        inner = fn.func if isinstance(fn, functools.partial) else fn
        self.fn = self.run = fn
        self.lock = lock
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if inspect.isclass(fn):
            raise PipelineError(f"{self.name} is a class. Pass an instance: task.use({self.name}(...)).")
        if not callable(fn):
            raise PipelineError(f"a middleware is a callable of ctx, but task.use got {fn!r}")
        for body in (fn, type(fn).__call__):
            if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
                raise PipelineError(f"{self.name} is `async def`, and nothing would await it. Make it a plain `def`.")
        try:
            inspect.signature(fn).bind(None)
        except TypeError as error:
            raise PipelineError(f"a middleware takes one argument, ctx, but {self.name} does not: {error}") from None
        except ValueError:  # a built-in with no signature
            pass

        found: _Tag = getattr(fn, _TAG, None) or getattr(inner, _TAG, _Tag())
        self.role, self.reads, self.writes = found.role, found.reads, found.writes
        self.label = label(f"the middleware {self.name} ({self.role or 'untagged'})")
        self.holds = held_by(fn)
        self.due = self.hook("due")
        self.stays_on_lead = getattr(fn, "stays_on_lead", False) is True
        self.lag = getattr(fn, "lag", 0)
        if type(self.lag) is not int or self.lag < 0:
            raise PipelineError(f"{self.name}.lag counts tickets, so it is a whole number from 0, not {self.lag!r}")

    def wrapped(self, wrappers: Iterable[Wrapper]) -> "Step":
        """Return a copy of this step that runs through `wrappers`, and keeps the original's tag and hooks."""
        step = copy.copy(self)
        for wrapper in wrappers:
            step.run = wrapper(step.run)
            if not callable(step.run):
                raise PipelineError(f"the wrapper {wrapper!r} must return a middleware, but returned {step.run!r}")
        return step

    def hook(self, name: str) -> Callable[..., Any] | None:
        found = getattr(self.fn, name, None)
        return found if callable(found) else None


def hooks(steps: Iterable[Step], name: str) -> list[Callable[..., Any]]:
    return [hook for step in steps if (hook := step.hook(name))]
