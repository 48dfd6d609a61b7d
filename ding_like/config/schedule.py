"""Values that change over a run."""

from collections.abc import Mapping
from typing import Any


def scheduled(value: float | Mapping[str, float], progress: Any) -> Any:
    """A number, or a `{start, end}` schedule's value at `progress`: a float or a tensor from 0 to 1."""
    return value if isinstance(value, int | float) else value["start"] + (value["end"] - value["start"]) * progress


def progress_of(cfg: Any, env_step: int) -> float:
    """Counted to the start of the latest rollout, so that a rate which falls to 0 does not waste the last one."""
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
