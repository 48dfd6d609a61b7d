"""One gradient step of an algorithm: a loss, the parameters that it trains, and its optimiser's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from ding_like.config.schedule import ScheduleLike
from ding_like.config.schema import Scheduled
from ding_like.errors import ConfigError
from ding_like.learning.losses import Measured
from ding_like.values.tree import Tree

Loss = Callable[[Tree, Tensor], Measured]


@dataclass
class Objective:
    """A loss and the parameters that it trains, with an Adam of their own."""

    loss: Loss
    parameters: Sequence[Tensor]
    name: str = ""
    """The metrics call the loss `NAME_loss`, and its gradient's norm `NAME_grad_norm`."""
    every: int = 1
    """The objective takes a step once in this many minibatches."""
    learning_rate: ScheduleLike | None = None
    """In place of `learn.learning_rate`."""
    then: Callable[[], None] | None = None
    """Runs after each of the objective's steps, and is captured with the step."""
    weight_decay: float | None = None
    """In place of `learn.weight_decay`."""

    def __post_init__(self) -> None:
        self._require("loss", callable(self.loss), "a function of (batch, progress)")
        is_listed = hasattr(self.parameters, "__iter__") and not isinstance(self.parameters, Tensor)
        self.parameters = list(self.parameters) if is_listed else self.parameters
        are_leaves = is_listed and all(isinstance(it, Tensor) and it.is_leaf for it in self.parameters)
        self._require("parameters", are_leaves, "a list of parameters, such as list(module.parameters())")
        self._require("parameters", len(set(self.parameters)) == len(self.parameters), "free of repeats")
        self._require("name", isinstance(self.name, str), "a text")
        self._require("every", isinstance(self.every, int) and self.every >= 1, "a whole number from 1")
        self._require("then", self.then is None or callable(self.then), "a function without arguments")
        decay = self.weight_decay or 0
        self._require("weight_decay", isinstance(decay, int | float) and decay >= 0, "a number from 0")
        if self.learning_rate is not None:
            try:
                self.learning_rate = _schedules().dump_python(_schedules().validate_python(self.learning_rate))
            except ValidationError:
                self._require("learning_rate", False, "a number from 0, or a schedule")

    def _require(self, field: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigError(f"an objective's `{field}` must be {wanted}, but is {getattr(self, field)!r:.80}")


@cache
def _schedules() -> TypeAdapter[Any]:
    return TypeAdapter(Scheduled)
