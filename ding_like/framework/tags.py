"""What a middleware says of itself: its role, its fields and its optional hooks."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from ding_like.errors import PipelineError

Middleware = Callable[[Any], Any]
_Target = TypeVar("_Target", bound=Callable[..., Any])
_TAG = "__ding_like_tag__"


class Role(StrEnum):
    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"
    FETCHER = "fetcher"


@dataclass(frozen=True)
class _Tag:
    role: str | None = None
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


def tag(role: Role | str, reads: Iterable[str] = (), writes: Iterable[str] = ()) -> Callable[[_Target], _Target]:
    """Give a function, class or instance its role, and declare the context fields that it reads and writes."""
    if not isinstance(role, str) or not role:
        raise PipelineError(f"tag needs a role, as in @tag(Role.LEARNER) or @tag('my_role'), but got {role!r}")
    found = _Tag(str(role), _names(reads), _names(writes))

    def decorate(target: Any) -> Any:
        if inspect.ismethod(target) or inspect.isbuiltin(target):  # these take no attributes
            target = functools.partial(target)
        setattr(target, _TAG, found)
        return target

    return decorate


def _names(fields: Iterable[str]) -> frozenset[str]:
    names = frozenset([fields] if isinstance(fields, str) else fields)
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise PipelineError(f"a tag lists field names, and {name!r} is none. Write reads=['a', 'b'].")
    return names


class Step:
    """One middleware in a pipeline."""

    def __init__(self, fn: Middleware) -> None:
        inner = fn.func if isinstance(fn, functools.partial) else fn
        self.fn = fn
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if inspect.isclass(fn):
            raise PipelineError(f"{self.name} is a class. Pass an instance: task.use({self.name}(...)).")
        if not callable(fn):
            raise PipelineError(f"a middleware is a callable of ctx, but task.use got {fn!r}")
        for body in (fn, type(fn).__call__):
            if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
                raise PipelineError(f"{self.name} is `async def`, and nothing would await it. Make it a plain `def`.")

        found: _Tag = getattr(fn, _TAG, None) or getattr(inner, _TAG, _Tag())
        self.role, self.reads, self.writes = found.role, found.reads, found.writes
        self.due = self.hook("due")
        self.lag = getattr(fn, "lag", 0)
        if type(self.lag) is not int or self.lag < 0:
            raise PipelineError(f"{self.name}.lag counts tickets, so it is a whole number from 0, not {self.lag!r}")

    def hook(self, name: str) -> Callable[..., Any] | None:
        found = getattr(self.fn, name, None)
        return found if callable(found) else None


def hooks(steps: Iterable[Step], name: str) -> list[Callable[..., Any]]:
    return [hook for step in steps if (hook := step.hook(name))]
