"""Sums up matches: the shares of wins, draws and losses, and a rating on Elo's scale."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import PurePath
from statistics import fmean

import numpy as np

from ding_like.envs.scores import Episode
from ding_like.learning.agents.assignment import is_function

_SCALE, _FARTHEST, _HALVINGS = 400.0, 20_000.0, 40
_SHARES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}


def shares_of(episodes: Sequence[Episode]) -> dict[str, float]:
    outcomes = [it.agents.outcome for it in episodes if it.agents and it.agents.outcome is not None]
    return {name: fmean(it == outcome for it in outcomes) for name, outcome in _SHARES.items() if outcomes}


def labels_of(opponents: Collection[int | str]) -> dict[int | str, str]:
    """The opponents' names in the metrics: a function's or a folder's own, or all of it where two are alike."""
    short = {it: _short_name(it) for it in opponents if isinstance(it, str)}
    counts = Counter([*short.values(), "pool"])
    return {it: "pool" if isinstance(it, int) else short[it] if counts[short[it]] == 1 else it for it in opponents}


def _short_name(opponent: str) -> str:
    return opponent.rpartition(":")[2] if is_function(opponent) else PurePath(opponent).name


def rating_from(opponents: Sequence[float], outcomes: Sequence[float]) -> float:
    """The rating that makes these outcomes likeliest. One more draw keeps it finite after nothing but wins."""
    ratings, total = np.array([*opponents, fmean(opponents)]), sum(outcomes) + 0.5
    low, high = -_FARTHEST, _FARTHEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        expected = (1 / (1 + 10 ** ((ratings - middle) / _SCALE))).sum()
        low, high = (middle, high) if expected < total else (low, middle)
    return round(low, 1)


class Ratings:
    """Rates each evaluation. Fixed opponents have 0, and a snapshot has the last rating up to its step."""

    def __init__(self) -> None:
        self._by_step: dict[int, float] = {}

    def add(self, env_step: int, episodes: Sequence[Episode]) -> float:
        """Return the rating of the policy that played these matches."""
        matches = [it.agents for it in episodes if it.agents]
        theirs = {opponent: self._rating_of(opponent) for opponent in {it.opponent for it in matches}}
        self._by_step[env_step] = rating_from(
            [theirs[it.opponent] for it in matches], [it.outcome or 0 for it in matches]
        )
        return self._by_step[env_step]

    def state_dict(self) -> dict[int, float]:
        return dict(self._by_step)

    def load_state_dict(self, state: dict[int, float]) -> None:
        self._by_step = dict(state)

    def _rating_of(self, opponent: int | str | None) -> float:
        earlier = [step for step in self._by_step if isinstance(opponent, int) and step <= opponent]
        return self._by_step[max(earlier)] if earlier else 0.0
