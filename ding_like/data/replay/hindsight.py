"""Hindsight experience replay (Andrychowicz et al., 2017): a goal that was reached later replaces the real one."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.replay.order import Numbers
from ding_like.data.replay.sampler import Stored
from ding_like.data.replay.timeline import Timeline
from ding_like.errors import RunError
from ding_like.values.tree import Tree

USUAL_SHARE = 0.8
_ACHIEVED, _DESIRED = ("next_obs", "achieved_goal"), ("obs", "desired_goal")
_CHECK_EVERY, _MOST_CHECKED = 64, 4096
_TOLERATED_ROWS, _TOLERATED_SHARE = 4, 0.02
"""Goals are stored as float32, so a step at the very edge of a goal may get the other reward."""


class Rewards(Protocol):
    def rewards(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any]: ...
    def terminations(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any] | None: ...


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
        self._checked_up_to = self._checked = self._wrong = 0

    def relabel(
        self, drawn: Numbers, window: Numbers, exists: NDArray[np.bool_], steps: Tree, rng: np.random.Generator
    ) -> NewGoals:
        """Choose goals for the `drawn` rows, and change the `reward` and `terminated` of their windows in `steps`."""
        self._check_new_rows()
        read, chance = self._buffer.read, rng.random((len(drawn), 2))
        ahead = (chance[:, 1] * (self._timeline.steps_after(drawn) + 1)).astype(np.int64)
        goals = read(_ACHIEVED, self._timeline.around(drawn, ahead[:, None])[0][:, 0])
        is_new = chance[:, 0] < self._share
        if (changed := exists & is_new[:, None]).any():
            rows, desired = window[changed], goals[changed.nonzero()[0]]
            given = read(_ACHIEVED, rows), desired, self._info(rows)
            steps["reward"][changed] = self._env.rewards(*given)
            if (ends := self._env.terminations(*given)) is not None:
                # An end that the real goal does not explain, such as a fall, remains.
                if (ended := steps["terminated"][changed].nonzero()[0]).size:
                    ends[ended] |= np.logical_not(self._env.terminations(*self._as_played(rows[ended])))  # type: ignore[arg-type]
                steps["terminated"][changed] = ends
        return NewGoals(self._buffer, is_new, goals)

    def _as_played(self, rows: Numbers) -> tuple[NDArray[Any], NDArray[Any], Tree]:
        return self._buffer.read(_ACHIEVED, rows), self._buffer.read(_DESIRED, rows), self._info(rows)

    def _info(self, rows: Numbers) -> Tree:
        return self._buffer.read("info", rows) if "info" in self._buffer.layout else {}

    def _check_new_rows(self) -> None:
        """Raise unless `compute_reward` gives the rewards that the steps had."""
        held = self._buffer.held
        if self._checked and held.stop < self._checked_up_to + _CHECK_EVERY:
            return
        rows = np.arange(max(self._checked_up_to, held.start, held.stop - _MOST_CHECKED), held.stop)
        stored, computed = self._buffer.read("reward", rows), self._env.rewards(*self._as_played(rows))
        wrong = np.flatnonzero(~np.isclose(stored, computed, 1e-3, 1e-4))
        self._checked_up_to, self._checked, self._wrong = held.stop, self._checked + len(rows), self._wrong + len(wrong)
        if len(wrong) and self._wrong > max(_TOLERATED_ROWS, _TOLERATED_SHARE * self._checked):
            raise RunError(
                f"replay.hindsight takes rewards from the env's compute_reward, but for {self._wrong:,} of "
                f"{self._checked:,} steps that differs from the step's own reward, such as {computed[wrong[0]]:g} for "
                f"{stored[wrong[0]]:g}. It must depend on its arguments alone, with the keys of `info` named in "
                "env.step_info_keys. A wrapper that changes rewards or goals needs a compute_reward of its own."
            )
