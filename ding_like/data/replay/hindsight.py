"""Hindsight experience replay (Andrychowicz et al., 2017): a goal that was reached later replaces the real one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.replay.order import Numbers
from ding_like.data.replay.reward_check import ACHIEVED, RewardCheck, Rewards, as_played
from ding_like.data.replay.sampler import Stored
from ding_like.data.replay.timeline import Timeline
from ding_like.values.tree import Tree

USUAL_SHARE = 0.8


class NewGoals(NamedTuple):
    """For each drawn row, whether it has a new goal, and which."""

    buffer: ReplayBuffer
    is_new: NDArray[np.bool_]
    goals: NDArray[Any]

    def observations(self, name: str, rows: Numbers) -> Tree:
        """The `obs` or `next_obs` of `rows`, which has as many rows for each drawn one."""
        desired = self.buffer.read((name, "desired_goal"), rows.reshape(len(self.is_new), -1))
        desired[self.is_new] = self.goals[self.is_new, None]
        stored: Tree = {key: Stored((name, key), rows) for key in self.buffer.layout[name]}
        return stored | {"desired_goal": desired.reshape(*rows.shape, *desired.shape[2:])}


class Hindsight:
    def __init__(self, buffer: ReplayBuffer, timeline: Timeline, env: Rewards, share: float) -> None:
        self._buffer, self._timeline, self._env = buffer, timeline, env
        self._share = USUAL_SHARE if share is True else share
        self._check = RewardCheck(buffer, env)

    def relabel(
        self, drawn: Numbers, window: Numbers, exists: NDArray[np.bool_], steps: Tree, rng: np.random.Generator
    ) -> NewGoals:
        """Choose goals for the `drawn` rows, and change the `reward` and `terminated` of their windows in `steps`."""
        self._check.new_rows()
        read, chance = self._buffer.read, rng.random((len(drawn), 2))
        ahead = (chance[:, 1] * (self._timeline.steps_after(drawn) + 1)).astype(np.int64)
        goals = read(ACHIEVED, self._timeline.around(drawn, ahead[:, None])[0][:, 0])
        is_new = chance[:, 0] < self._share
        if (changed := exists & is_new[:, None]).any():
            rows, desired = window[changed], goals[changed.nonzero()[0]]
            achieved, real, info = as_played(self._buffer, rows)
            steps["reward"][changed] = self._env.rewards(achieved, desired, info)
            if (ends := self._env.terminations(achieved, desired, info)) is not None:
                # An end that the real goal does not explain, such as a fall, remains.
                if (ended := steps["terminated"][changed]).any():
                    ends |= ended & (self._env.terminations(achieved, real, info) == 0)
                steps["terminated"][changed] = ends
        return NewGoals(self._buffer, is_new, goals)
