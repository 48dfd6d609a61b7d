"""What a manager is asked to do, and what it reports."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ding_like.envs.buffers import Buffers
from ding_like.envs.factory import Recipe
from ding_like.envs.scores import Episode
from ding_like.envs.spaces import Spaces

CLOSE_TIMEOUT_S = 60.0


class Phase(IntEnum):
    """What an env is doing. Each has a time-out."""

    IDLE, BUILD, RESET, STEP, CALL, CLOSE = range(6)

    def __str__(self) -> str:
        return ("between calls", "while it was built", "in reset()", "in step()", "in a call", "in close()")[self]


class Timeouts(NamedTuple):
    start: float
    reset: float
    step: float

    def of(self, phase: Phase) -> float:
        return (self.start, self.start, self.reset, self.step, self.reset, CLOSE_TIMEOUT_S)[phase]

    def passed(self, phase: Phase) -> str:
        key = ("start", "start", "reset", "step", "reset", None)[phase]
        limit = f"{self.of(phase):g} s"
        return f"took longer than {f'env.{key}_timeout ({limit})' if key else limit} {phase}"


class Overdue(BaseException):
    """Raised inside an env that has passed its time-out. The env's own `except Exception` does not catch it."""


ENV_FAILURES = (Exception, SystemExit, Overdue)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    spaces: Spaces
    name: str
    indices: range
    """The envs' indices in the whole run."""
    timeouts: Timeouts
    info_keys: tuple[str, ...]
    attributes: dict[str, Any]
    """What `set_attr` has set. A new env gets them before its first reset."""
    reports_starts: bool = False

    def where(self, index: int, step: int) -> str:
        return f"{self.name} env {index}, at its step {step}"


class Fault(NamedTuple):
    """Reports that an env failed and is gone. The next `start` rebuilds it."""

    env: int
    reason: str | None
    """None if the env was lost only because another env failed."""
    trace: str = ""
    stepped: bool = False
    """Whether this step's transition is whole, as it is when only the reset after it failed."""

    @classmethod
    def of(cls, env: int, phase: Phase, error: BaseException, timeouts: Timeouts) -> "Fault":
        report = traceback.TracebackException.from_exception(error)
        theirs = [frame for frame in report.stack if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
        report.stack[:] = theirs or report.stack
        if isinstance(error, Overdue):
            return cls(env, timeouts.passed(phase), "".join(["It was at:\n", *report.stack.format()]).rstrip())
        return cls(env, f"raised {error!r:.200} {phase}", "".join(report.format()).rstrip())


class Start(NamedTuple):
    """Reports a reset that can be repeated. A resume plays the env's actions again from the latest of these."""

    env: int
    is_seeded: bool
    generators: dict[str, Any]
    """Their states just before the reset."""
    fingerprint: list[Any]
    """Of the observation that it gave."""


Event = Episode | Fault | Start


class Manager(Protocol):
    buffers: Buffers

    def start(self, seeds: Mapping[int, int], steps: int, cap: int | None) -> list[Event]:
        """Reset these envs, first building any that are missing, and set the step count to `steps`.

        With a `cap`, each env plays only one episode, which is cut at that length.
        """

    def step(self) -> list[Event]:
        """Apply `buffers.action`, and fill the other buffers."""

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]: ...

    def read(self, fn: Callable[[Any], Any]) -> list[Any]:
        """What `fn` gives for each env object. A vector env comes after those that it holds."""

    def set_attr(self, name: str, value: Any) -> list[bool]:
        """Set an attribute of each env, and return whether each env had it before."""

    def close(self) -> None: ...


class RestoringManager(Manager, Protocol):
    """A manager of plain envs, which can put each back into an earlier state."""

    def pause(self, indices: Sequence[int], close: bool) -> list[Event]:
        """Leave these envs out of the next steps, until they are started or restored."""

    def restore(self, saved: Mapping[int, dict[str, Any]], steps: int) -> list[Event]:
        """Repeat each env's `Start`, or load what `dump` gave."""

    def dump(self) -> list[dict[str, Any] | str | None]:
        """For each env its state, or why that cannot be saved, or None if it has no `state_dict`."""
