"""The context that middleware share, and the rules of its fields."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from ding_like.errors import PipelineError
from ding_like.values import tensors

FINISH = "finish"
"""A middleware lists this among its writes if it may end the run. The loop itself reads it."""

Merge = Literal["sum", "list"] | Callable[[list[Any]], Any] | None


@dataclass(frozen=True)
class Field:
    default: Any = None
    keep: bool = False
    merge: Merge = None

    def fresh(self) -> Any:
        return copy.deepcopy(self.default)

    def merged(self, values: Sequence[Any], sent: Any, present: Any) -> Any:
        """Return the field's new value on the lead, after the nodes were given `sent` and replied with `values`."""
        if self.merge is None:
            return values[0]
        if self.merge == "list":
            return list(values)
        if self.merge == "sum":
            # Increments, not values: with a lag the lead has moved on since it sent the ticket.
            for value in values:
                increment = value if sent is None else value - sent
                present = increment if present is None else present + increment
            return present
        return self.merge(list(values))


def joined(parts: list[list[Any]]) -> list[Any]:
    return [item for part in parts for item in part]


@dataclass
class Context:
    """The state of one iteration. Subclass it, or declare fields with `task.field`."""

    total_step: int = 0

    _kept = frozenset({"total_step"})
    _merges: ClassVar[Mapping[str, Merge]] = {}
    _clock: ClassVar[tuple[str, ...]] = ("total_step",)

    def keep(self, *keys: str) -> None:
        """Carry these fields into every later iteration."""
        self._kept = self._kept.union(keys)

    def renew(self) -> Self:
        """The next iteration's context: fresh but for the kept fields."""
        new, old = type(self)(), vars(self)
        vars(new).update({key: old[key] for key in self._kept if key in old}, _kept=self._kept)
        new.total_step = self.total_step + 1
        return new

    def has_attr(self, key: str) -> bool:
        """Whether the field has been set."""
        return hasattr(self, key)


@dataclass
class OnlineRLContext(Context):
    """The fields of the stock middleware."""

    env_step: int = 0
    env_episode: int = 0
    train_iter: int = 0
    weights: Any = None
    last_eval_iter: int = -1
    last_eval_value: float = -math.inf
    fixed_players: Any = None
    pool_outcomes: Any = None

    collect_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    trajectories: Any = None
    train_data: Any = None
    train_output: Any = None
    eval_output: Any = None
    eval_task: Any = None
    eval_value: float = -math.inf

    _kept = Context._kept | {"env_step", "env_episode", "train_iter", "weights", "last_eval_iter", "last_eval_value"}
    _kept |= {"fixed_players", "pool_outcomes"}
    _merges: ClassVar[Mapping[str, Merge]] = {
        "env_step": "sum",
        "env_episode": "sum",
        "train_iter": "sum",
        "trajectories": tensors.collate,
        "pool_outcomes": joined,
    }
    _clock: ClassVar[tuple[str, ...]] = ("env_step", "train_iter")


USUAL_WRITERS = {
    "collect_kwargs": "eps_greedy_handler",
    "env_step": "StepCollector",
    "fixed_players": "opponent_handler",
    "trajectories": "StepCollector",
    "train_data": "gae_estimator",
}
"""The stock middleware that usually writes each field. Error messages suggest these."""


@dataclass
class OfflineRLContext(Context):
    """For training on stored data, with no envs to step."""

    train_iter: int = 0
    train_epoch: int = 0
    weights: Any = None
    last_eval_iter: int = -1
    last_eval_value: float = -math.inf

    train_data: Any = None
    train_output: Any = None
    eval_output: Any = None
    eval_task: Any = None
    eval_value: float = -math.inf
    held_out_loss: float | None = None

    _kept = Context._kept | {"train_iter", "train_epoch", "weights", "last_eval_iter", "last_eval_value"}
    _merges: ClassVar[Mapping[str, Merge]] = {"train_iter": "sum"}
    _clock: ClassVar[tuple[str, ...]] = ("train_iter",)


def declare(ctx: Context, name: str, field: Field) -> Field:
    """Check a user's field, and give `ctx` its first value."""
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or name[0] == "_"
        or name == FINISH
        or hasattr(Context, name)
    ):
        raise PipelineError(f"{name!r} cannot name a field. Choose an identifier that the runtime does not use itself.")
    if not (field.merge in (None, "sum", "list") or callable(field.merge)):
        raise PipelineError(f"the field {name!r} has merge={field.merge!r}. Use 'sum', 'list', a function or None.")
    setattr(ctx, name, field.fresh())
    if field.keep:
        ctx.keep(name)
    return dataclasses.replace(field, merge=field.merge or ctx._merges.get(name))


def renewed(ctx: Context, declared: Mapping[str, Field]) -> Context:
    new = ctx.renew()
    for name, field in declared.items():
        if name not in new._kept:
            setattr(new, name, field.fresh())
    return new


def fields_of(ctx: Context, declared: Mapping[str, Field]) -> dict[str, Field]:
    """Every field that is known before the first step."""
    names = {name for name in vars(ctx) if not name.startswith("_")} | ctx._kept
    fields = {name: Field(merge=ctx._merges.get(name)) for name in names} | dict(declared)
    return {name: dataclasses.replace(field, keep=name in ctx._kept) for name, field in fields.items()}


def counters_of(ctx: Context) -> dict[str, Any]:
    """The counters that stamp a metric row."""
    return {name: int(getattr(ctx, name)) for name in ctx._clock}
