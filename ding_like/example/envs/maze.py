"""A maze whose only reward is at its far end."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

PLAN = (
    ".......",
    "######.",
    ".......",
    ".######",
    ".......",
    "######.",
    "G......",
)
CELLS = [(row, column) for row, line in enumerate(PLAN) for column, mark in enumerate(line) if mark != "#"]
MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)


class Maze(gym.Env[NDArray[np.float32], Any]):
    """Starts at the top left, shows its cell one-hot, and pays 1 at G."""

    def __init__(self, max_steps: int = 60) -> None:
        self.max_steps = max_steps
        self.observation_space, self.action_space = Box(0, 1, (len(CELLS),)), Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self.cell, self.steps = (0, 0), 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        down, right = MOVES[action]
        if (target := (self.cell[0] + down, self.cell[1] + right)) in CELLS:
            self.cell = target
        self.steps += 1
        arrived = PLAN[self.cell[0]][self.cell[1]] == "G"
        return self._observe(), float(arrived), arrived, self.steps >= self.max_steps, {}

    def _observe(self) -> NDArray[np.float32]:
        return np.array([cell == self.cell for cell in CELLS], np.float32)
