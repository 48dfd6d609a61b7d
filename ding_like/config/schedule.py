"""Values that change over a run."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

ScheduleLike = float | Mapping[str, Any] | Sequence[Sequence[float]]


def scheduled(value: ScheduleLike, progress: Any) -> Any:
    """A schedule's value at `progress`, from 0 to 1. That may be a tensor, so no branch here depends on it."""
    if isinstance(value, int | float):
        return value
    if not isinstance(value, Mapping):
        return value[0][1] + sum((b[1] - a[1]) * _share(progress, a[0], b[0]) for a, b in pairwise(value))
    start, end, shape, warmup = value["start"], value["end"], value.get("shape"), value.get("warmup")
    share = _share(progress, warmup, 1) if warmup else progress
    if shape == "cosine":
        share = (1 - (math.cos(math.pi * share) if isinstance(share, int | float) else (math.pi * share).cos())) / 2
    result = start * (end / start) ** share if shape == "exponential" else start + (end - start) * share
    return result * _share(progress, 0, warmup) if warmup else result


def _share(progress: Any, begin: float, end: float) -> Any:
    """How much of the way from `begin` to `end` lies behind `progress`, from 0 to 1."""
    if begin == end:
        return (progress >= end) * 1.0
    share = (progress - begin) / (end - begin)
    return min(max(share, 0.0), 1.0) if isinstance(share, float) else share.clamp(0, 1)


def clock_of(cfg: Any) -> tuple[str, int]:
    """The context's field that the budget, the schedules and each `every` follow, and the budget."""
    return (
        ("env_step", cfg["max_env_step"])
        if cfg.get("max_train_iter") is None
        else ("train_iter", cfg["max_train_iter"])
    )


def progress_of(cfg: Any, env_step: int) -> float:
    """The run's progress from 0 to 1, as of the latest rollout's start, so that the last rollout's rate is above 0.

    Under `max_train_iter`, `env_step` is the number of gradient steps.
    """
    if cfg.get("max_train_iter") is not None:
        return float(min(env_step / cfg.max_train_iter, 1.0))
    return float(min(max((env_step - cfg.collect.n_sample) / cfg.max_env_step, 0.0), 1.0))


class Every:
    """Fires once each time that a counter passes a multiple of `period`, so steps of any size add no drift."""

    def __init__(self, period: int | None) -> None:
        self._period, self._passed = period, 0
        self.last = 0
        """The count at which it last fired."""

    def __call__(self, count: int) -> bool:
        if self._period is None or count // self._period <= self._passed:
            return False
        self._passed, self.last = count // self._period, count
        return True
