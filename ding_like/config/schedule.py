"""Values that change over a run."""

from collections.abc import Mapping


def scheduled(value: float | Mapping[str, float], progress: float) -> float:
    """A number, or a `{start, end}` schedule's value at `progress`, which goes from 0 to 1."""
    if not isinstance(value, Mapping):
        return value
    return value["start"] + (value["end"] - value["start"]) * min(max(progress, 0.0), 1.0)


class Every:
    """Fires once each time that a counter passes a multiple of `period`, so steps of any size add no drift."""

    def __init__(self, period: int | None) -> None:
        self._period, self._passed = period, 0

    def __call__(self, count: int) -> bool:
        if self._period is None or count // self._period <= self._passed:
            return False
        self._passed = count // self._period
        return True
