"""An episode's score, and the other numbers that its last `info` gives."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ding_like.envs.contract import number

_NAMED_LIKE_A_FLAG = re.compile(
    r"(^|[./])(is|has)_[^.]*$|success|solved|reached|crash|collided|(^|[./_])(won|win)$", re.IGNORECASE
)


class Results(NamedTuple):
    """How an episode went for several agents."""

    returns: dict[str, float]
    """Of each agent that appeared. In a match they are those of the trained side."""
    teams: dict[str, float]
    """For each trained policy, the sum over the agents that it played."""
    opponent: int | str | None = None
    """In a match: the id of a snapshot in the pool, or the name of a fixed opponent."""
    outcome: float | None = None
    """In a match: 1 for a win, 0.5 for a draw, 0 for a loss."""


class Episode(NamedTuple):
    env: int
    score: float
    length: int
    info: dict[str, float]
    agents: Results | None = None


def chosen_info(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Return the numbers that `info` has for `keys`. `a.b` is `info["a.b"]`, or else `info["a"]["b"]`."""
    found = {key: number(value, f"info[{key!r}]") for key in keys if (value := find_in(info, key)) is not None}
    return {key: value for key, value in found.items() if not math.isnan(value)}


def info_row(info: Mapping[str, Any], keys: Sequence[str]) -> list[float]:
    """A number for each of `keys`, or NaN where `info` has none."""
    found = chosen_info(info, keys)
    return [found.get(key, math.nan) for key in keys]


def recorded_score(info: Mapping[str, Any], key: str = "episode") -> float | None:
    """The return that `RecordEpisodeStatistics` or a `Monitor` saw, before an outer wrapper changed the rewards."""
    record = info.get(key)
    return number(record["r"], f"info[{key!r}]['r']") if isinstance(record, Mapping) and "r" in record else None


class Scores:
    """Applies `env.score_key`, and fills in flags: many envs set one only when it is true, so a missing flag is 0.

    A key is a flag while all its values have been 0 or 1. Before the first value, its name decides.
    """

    def __init__(self, settings: Any) -> None:
        """`settings` is the config's `env`."""
        self._score_key = settings.score_key
        self._is_flag = {key: bool(_NAMED_LIKE_A_FLAG.search(key)) for key in wanted_keys(settings)}
        self._numbers: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"is_flag": dict(self._is_flag), "numbers": sorted(self._numbers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_flag = {key: state["is_flag"].get(key, is_flag) for key, is_flag in self._is_flag.items()}
        self._numbers = set(state["numbers"])

    def completed(self, episodes: list[Episode]) -> list[Episode]:
        """Fill in flags and scores. A missing score becomes NaN, and other missing numbers stay out of `info`."""
        if not self._is_flag:
            return episodes
        for key, value in (item for episode in episodes for item in episode.info.items()):
            if value not in (0, 1):
                self._numbers.add(key)
            self._is_flag[key] = key not in self._numbers
        flags = {key: 0.0 for key, is_flag in self._is_flag.items() if is_flag}
        filled = [episode._replace(info=flags | episode.info) for episode in episodes]
        return [it._replace(score=it.info.get(self._score_key, math.nan)) if self._score_key else it for it in filled]


def wanted_keys(settings: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*settings.info_keys, *filter(None, [settings.score_key])]))


def find_in(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    splits = [(key[:place], key[place + 1 :]) for place, letter in enumerate(key) if letter == "."]
    return next((found for top, rest in splits if (found := find_in(info.get(top), rest)) is not None), None)
