"""Views of a context that turn a use of an undeclared field into an error instead of a stale value or a None."""

from collections.abc import Callable, Iterable
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.context import Context
from ding_like.framework.tags import Step


class UndeclaredField(PipelineError):
    """Not an AttributeError, which `getattr(ctx, name, None)` would swallow."""

    def __init__(self, field: str, use: str) -> None:
        super().__init__(field, use)
        self.field, self.use = field, use
        self.step: Step | None = None

    def __str__(self) -> str:
        if self.step is None:
            return f"a middleware {self.use} ctx.{self.field}, which its tag does not declare"
        if self.use == "reads" and self.field in self.step.reads:
            return (
                f"{self.step.name} reads ctx.{self.field}, but no middleware before it has set that in this iteration"
            )
        declared = {"reads": self.step.reads, "writes": self.step.writes}
        if self.use == "reads" and self.field in self.step.writes - self.step.reads:
            problem = "before it has set it"
        else:
            problem = "without declaring it"
        declared[self.use] |= {self.field}
        lists = "".join(f", {use}={sorted(names)}" for use, names in declared.items() if names)
        return f"{self.step.name} {self.use} ctx.{self.field} {problem}. Tag it @tag({self.step.role!r}{lists})."


class _Absent:
    """Hides a field's class-level default. A value in the instance still wins, at no cost."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, view: object, owner: type) -> Any:
        raise UndeclaredField(self.name, "reads")


class _Hidden(_Absent):
    """Hides the instance's value as well."""

    def __set__(self, view: object, value: Any) -> None:
        vars(view)[self.name] = value


View = Callable[[dict[str, Any]], Any]


def section_view(ctx: Context, fields: Iterable[str], writes: frozenset[str]) -> View:
    """Return a factory of contexts like `ctx` that hold only the given values and allow setting only `writes`."""

    def read_missing(view: object, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else UndeclaredField(name, "reads")

    def write(view: object, name: str, value: Any) -> None:
        if name not in writes and not name.startswith("_"):
            raise UndeclaredField(name, "writes")
        vars(view)[name] = value

    return _view(ctx, {"__getattr__": read_missing, "__setattr__": write} | {name: _Absent(name) for name in fields})


def lead_view(ctx: Context, hidden: Iterable[str]) -> View:
    """Makes contexts like `ctx` that share the given values but refuse to show the `hidden` ones."""
    return _view(ctx, {name: _Hidden(name) for name in hidden})


def _view(ctx: Context, namespace: dict[str, Any]) -> View:
    def show(view: object) -> str:
        return f"{type(view).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(view).items() if k[0] != '_')})"

    kind = type(type(ctx).__name__, (type(ctx),), {**namespace, "__repr__": show})

    def make(values: dict[str, Any]) -> Any:
        view: Any = object.__new__(kind)
        object.__setattr__(view, "__dict__", values)
        return view

    return make
