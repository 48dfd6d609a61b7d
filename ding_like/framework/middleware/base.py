"""The base class of middleware that are built with the run's config."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, TypeVar, overload

from ding_like.config import clock_of, has_agents
from ding_like.data.batches import as_float32_tensor
from ding_like.errors import PipelineError
from ding_like.framework.context import USUAL_WRITERS
from ding_like.values.tensors import to_dict
from ding_like.values.tree import Tree, map_leaves

_Kind = TypeVar("_Kind")


class BaseMiddleware:
    """Holds `cfg`, which becomes the run's config, and checks arguments and fields with clear errors."""

    def __init__(self, cfg: Any) -> None:
        if not isinstance(cfg, Mapping) or not hasattr(cfg, "max_env_step"):
            raise PipelineError(f"{type(self).__name__}'s first argument must be what compile_config returned")
        self.cfg: Any = cfg
        self.clock = clock_of(cfg)[0]
        """The field that the budget and each `every` count: `env_step`, or under `max_train_iter` `train_iter`."""

    @property
    def budget(self) -> int:
        return clock_of(self.cfg)[1]

    def now(self, ctx: Any) -> int:
        step: int = getattr(ctx, self.clock)
        return step

    @property
    def run_config(self) -> Any:
        return self.cfg

    @overload
    def expect(self, value: object, kind: type[_Kind], spelling: str) -> _Kind: ...
    @overload
    def expect(self, value: object, kind: UnionType, spelling: str) -> Any: ...
    def expect(self, value: object, kind: Any, spelling: str) -> Any:
        """Return an argument if it is a `kind`. `spelling` tells the user what to pass instead."""
        if not isinstance(value, kind):
            raise PipelineError(f"{type(self).__name__} takes {spelling}, but got a {type(value).__name__}")
        return value

    def expect_one_policy(self, ctx: Any) -> None:
        """For `setup`. Raise if the run has several agents, and this middleware is not inside `for_policy`."""
        if has_agents(self.cfg) and not hasattr(ctx, "policy_name"):
            name = type(self).__name__
            raise PipelineError(f"{name} serves one policy. With several agents, write for_policy(NAME, {name}(...)).")

    def read_tensors(self, ctx: Any, name: str) -> Tree:
        """Return a field that holds a tree as a dict of tensors, with sorted keys."""
        return map_leaves(as_float32_tensor, to_dict(self.read_field(ctx, name)))

    def read_field(self, ctx: Any, name: str, key: str | None = None) -> Any:
        """Return a field, or raise if it is unset. The plan cannot check what untagged middleware supply."""
        value = getattr(ctx, name, None)
        if value is None or (key not in value if key else type(value) is dict and not value):
            place = f"{name}[{key!r}]" if key else name
            example = f", such as {USUAL_WRITERS[name]}" if name in USUAL_WRITERS else ""
            raise PipelineError(
                f"{type(self).__name__} reads ctx.{place}, but no middleware before it has set that. "
                f"Put one there{example}."
            )
        return value
