"""Holds a goal env's `compute_reward` to the rewards that its steps gave, since hindsight relies on it."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.replay.order import Numbers
from ding_like.errors import RunError
from ding_like.values.tree import Tree

ACHIEVED, DESIRED = ("next_obs", "achieved_goal"), ("obs", "desired_goal")
_CHECK_EVERY, _MOST_CHECKED, _EPISODES_TO_TELL = 64, 4096, 20
_TOLERATED_ROWS, _TOLERATED_SHARE = 4, 0.02
"""Goals are stored as float32, so a step at the very edge of a goal may get the reward of the other side."""


class Rewards(Protocol):
    def rewards(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any]: ...
    def terminations(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any] | None: ...


def as_played(buffer: ReplayBuffer, rows: Numbers) -> tuple[NDArray[Any], NDArray[Any], Tree]:
    """The arguments of `compute_reward` for these steps, with their real goals."""
    info = buffer.read("info", rows) if "info" in buffer.layout else {}
    return buffer.read(ACHIEVED, rows), buffer.read(DESIRED, rows), info


class RewardCheck:
    def __init__(self, buffer: ReplayBuffer, env: Rewards) -> None:
        self._buffer, self._env = buffer, env
        self._up_to = self._checked = self._wrong = self._unknown = self._episodes = 0
        self._goal_matters = False

    def new_rows(self) -> None:
        held, read = self._buffer.held, self._buffer.read
        if self._checked and held.stop < self._up_to + _CHECK_EVERY:
            return
        rows = np.arange(max(self._up_to, held.start, held.stop - _MOST_CHECKED), held.stop)
        self._up_to, self._checked = held.stop, self._checked + len(rows)
        achieved, desired, info = as_played(self._buffer, rows)
        computed, at_goal = (self._env.rewards(achieved, goal, info) for goal in (desired, achieved))
        self._goal_matters |= bool((computed != at_goal).any())
        self._episodes += int(np.count_nonzero(read("terminated", rows) | read("truncated", rows)))
        self._compare(read("reward", rows), computed, at_goal)
        if not self._goal_matters and self._episodes >= _EPISODES_TO_TELL:
            raise RunError(
                f"replay.hindsight changes the goal, but in {self._checked:,} steps the env's compute_reward gave the "
                "same for the achieved goal as for the real one. It must use its argument desired_goal."
            )

    def _compare(self, stored: NDArray[Any], computed: NDArray[Any], at_goal: NDArray[Any]) -> None:
        if not (wrong := np.flatnonzero(~np.isclose(stored, computed, 1e-3, 1e-4))).size:
            return
        self._wrong += len(wrong)
        self._unknown += int(np.count_nonzero(~np.isin(stored[wrong], [computed, at_goal])))
        if self._unknown > _TOLERATED_ROWS or self._wrong > max(_TOLERATED_ROWS, _TOLERATED_SHARE * self._checked):
            raise RunError(
                f"replay.hindsight takes rewards from the env's compute_reward, but for {self._wrong:,} of "
                f"{self._checked:,} steps that differs from the step's own reward, such as {computed[wrong[0]]:g} for "
                f"{stored[wrong[0]]:g}. It must depend on its arguments alone, with the keys of `info` named in "
                "env.step_info_keys. A wrapper that changes rewards or goals needs a compute_reward of its own."
            )
