"""Marks each stored step with its time and its episode, so that a sampler can find the steps around it.

A time is a step's number in the replay, with the env's index in its low bits. So times rise in the order in which rows
are stored, and a binary search finds one, whatever rows are missing. An episode is known by its first step's time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.nstep import RESTARTED, differ
from ding_like.data.replay.ring import Ring
from ding_like.values.tree import Tree, map_leaves

TIME, EPISODE = "replay_time", "replay_episode"
ONE_STEP = 2**24
Numbers = NDArray[np.int64]


def with_order(steps: Tree, ring: Ring | None) -> Tree:
    """Add `TIME` and `EPISODE` to `[T, N, ...]` steps that are about to follow those in `ring`."""
    count, envs = steps["reward"].shape
    now = int(ring.read_leaf((TIME,), np.array([ring.held[-1]]))[0]) // ONE_STEP + 1 if ring and ring.held else 0
    times = (now + np.arange(count, dtype=np.int64)[:, None]) * ONE_STEP + np.arange(envs)
    begins = np.zeros((count, envs), bool)
    begins[1:] = np.logical_or(steps["terminated"], steps["truncated"])[:-1]
    if "valid" in steps:
        begins[1:] |= np.logical_not(steps["valid"][:-1])
    for name in steps.keys() & {"first", RESTARTED}:
        begins |= steps[name].astype(bool)
    episodes = np.where(begins, times, 0)
    episodes[0] = np.where(begins[0], times[0], _continued(ring, steps, times[0])) if ring and now else times[0]
    marked = {**steps, TIME: times, EPISODE: np.maximum.accumulate(episodes)}
    return {name: marked[name] for name in sorted(marked) if name != RESTARTED}


def find(ring: Ring, times: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
    """The numbers of the rows with these times, and whether each is held."""
    stored, held = ring.tree[TIME], ring.held
    older = stored[held.start % ring.size :][: len(held)]
    rank = older.searchsorted(times) + stored[: len(held) - len(older)].searchsorted(times)
    numbers = np.minimum(held.start + rank, held[-1])
    return numbers, stored[numbers % ring.size] == times


def _continued(ring: Ring, steps: Tree, times: Numbers) -> Numbers:
    """The episode of each env's previous step, if its observation shows that it goes on, and else a new one."""
    before, goes_on = find(ring, times - ONE_STEP)

    def read(name: str) -> Any:
        return ring.read_leaf((name,), before)

    goes_on &= ~np.logical_or(read("terminated"), read("truncated"))
    goes_on &= ~differ(map_leaves(lambda leaf: leaf[None], read("next_obs")), steps["obs"])
    return np.where(goes_on, read(EPISODE), times)
