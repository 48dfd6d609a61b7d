"""What a sweep is. Its folder stores this, so that a resume needs no flags."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ding_like.entry.results.curves import RETURN
from ding_like.entry.sweep.space import Range, Space, as_stored, landmarks, read_space
from ding_like.errors import UsageError

MAX_RUNS = 10_000
_MAY_RISE = ("seeds", "trials")


@dataclass
class Definition:
    main: str | None = None
    """None stands for the stock pipeline."""
    package: str = field(default_factory=lambda: str(Path.cwd()))
    config: dict[str, Any] = field(default_factory=dict)
    """The settings that all runs share, as a layer over the script's."""
    vary: dict[str, Any] = field(default_factory=dict)
    seeds: int = 5
    trials: int | None = None
    metric: str = RETURN
    minimize: bool = False

    def __post_init__(self) -> None:
        for name in _MAY_RISE:
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 1):
                raise UsageError(f"{name} is a whole number from 1, not {count!r}")
        if type(self.first_seed) is not int or self.first_seed < 0:
            raise UsageError(f"the seed is a whole number from 0, not {self.first_seed!r}")
        if self.trials and not self.space:
            raise UsageError(
                "--trials searches among settings. Name some, as in --vary learn.learning_rate=1e-5..1e-2."
            )
        if not self.trials and (ranges := [key for key, it in self.space.items() if isinstance(it, Range)]):
            raise UsageError(f"{ranges[0]} has a range, which is for a search. Add --trials N, or list values as A,B.")
        if self.runs > MAX_RUNS:
            raise UsageError(f"a sweep has at most {MAX_RUNS:,} runs, and this one would have {self.runs:,}")

    @classmethod
    def of(cls, given: Mapping[str, Any], stored: Mapping[str, Any]) -> "Definition":
        """`given` has None or an empty value for what the user has left out."""
        given = {**given, "vary": as_stored(read_space(given["vary"] or {}))}
        given = json.loads(
            json.dumps({name: it for name, it in given.items() if it or type(it) is int}, default=_plain)
        )
        for name, value in given.items() if stored else ():
            has_risen = name in _MAY_RISE and stored[name] and type(value) is int and value > stored[name]
            changes_no_run = name == "package" or (name in ("metric", "minimize") and not stored["trials"])
            if value != stored[name] and not (has_risen or changes_no_run):
                raise UsageError(
                    f"the sweep has {name} = {stored[name]!r}, and this one {value!r}. "
                    "A resume can only raise --seeds or --trials. For other settings start a new sweep."
                )
        if stored:
            given["vary"] = stored["vary"]  # in its order, which the folders' names follow
        return cls(**{**stored, **given})

    @cached_property
    def space(self) -> Space:
        return read_space(self.vary)

    @property
    def first_seed(self) -> Any:
        return self.config.get("seed", 0)

    @property
    def runs(self) -> int:
        """A search has its trials, and then the best and the plain settings on each seed."""
        if self.trials:
            return self.trials + 2 * self.seeds
        return self.seeds * math.prod(map(len, landmarks(self.space).values()))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else repr(value)
