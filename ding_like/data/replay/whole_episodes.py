"""Holds back the transitions of several agents until their episodes end, so that a replay gets them without gaps."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ding_like.data.batches import as_numpy
from ding_like.data.replay.nstep import RESTARTED, transitions
from ding_like.values.tree import Tree, leaves, map_leaves, with_leaves

LONGEST = 512
"""A longer episode goes in pieces of about so many transitions."""


class WholeEpisodes:
    """Agents wait and leave, so their columns fill at different rates, and a step's successor may come much later."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Tree]] = {}

    def add(self, rollout: Tree, nstep: int | None) -> Iterator[Tree]:
        """Yield what the rollout completes, as `[steps, 1, ...]` arrays.

        These are transitions of `nstep` steps, or without that single steps for a replay that keeps their order.
        """
        for episode in self._completed(map_leaves(as_numpy, rollout)):
            count = len(episode["valid"])
            yield transitions(episode, count, nstep) if nstep else episode | {RESTARTED: np.arange(count)[:, None] == 0}

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": {column: list(parts) for column, parts in self._waiting.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = {column: list(parts) for column, parts in state["waiting"].items()}

    def _completed(self, steps: Tree) -> Iterator[Tree]:
        restarted, valid = steps.pop(RESTARTED, None), steps["valid"]
        ends = steps["terminated"] | steps["truncated"]
        for column in sorted(self._waiting):
            if column >= valid.shape[1] or (restarted is not None and restarted[0, column]):
                yield from self._take(column)
        for column in np.flatnonzero((valid | ends).any(0)).tolist():
            start, stops = 0, [*np.flatnonzero(ends[:, column]) + 1, None]
            for stop in stops:
                if len(rows := start + np.flatnonzero(valid[start:stop, column])):
                    part = map_leaves(itemgetter((rows, slice(column, column + 1))), steps)
                    self._waiting.setdefault(column, []).append(part)
                if stop is not None or sum(len(it["valid"]) for it in self._waiting.get(column, ())) >= LONGEST:
                    yield from self._take(column)
                start = stop or 0

    def _take(self, column: int) -> Iterator[Tree]:
        if parts := self._waiting.pop(column, None):
            by_leaf = zip(*([leaf for _, leaf in leaves(part)] for part in parts), strict=True)
            yield with_leaves(parts[0], map(np.concatenate, by_leaf))
