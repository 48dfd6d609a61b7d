"""A hidden trend, seen through noisy indicators."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

WINDOW, EPISODE, REVERSAL = 40, 100, 0.02
LOADINGS = np.linspace(-0.2, 0.2, 11)
"""How far the trend moves each indicator. Their noise has a deviation of 1, so one row says little."""


class TimeSeries(gym.Env[NDArray[np.float32], Any]):
    """Shows the last 40 rows of 11 indicators. The action bets on down (0) or up (1), and wins or loses 1."""

    def __init__(self) -> None:
        self.observation_space = Box(-np.inf, np.inf, (WINDOW, len(LOADINGS)))
        self.action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        rng, length = self.np_random, WINDOW + EPISODE
        self.trend = rng.choice([-1, 1]) * np.where(rng.random(length) < REVERSAL, -1, 1).cumprod()
        self.rows = self.trend[:, None] * LOADINGS + rng.standard_normal((length, len(LOADINGS)))
        self.now = WINDOW
        return self._observe(), {}

    def step(self, action: int) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        reward = float((2 * action - 1) * self.trend[self.now])
        self.now += 1
        return self._observe(), reward, False, self.now == len(self.rows), {}

    def _observe(self) -> NDArray[np.float32]:
        return np.array(self.rows[self.now - WINDOW : self.now], np.float32)
