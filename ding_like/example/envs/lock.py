"""A combination lock whose difficulty can change during a run."""

from typing import Any

import gymnasium as gym
from gymnasium.spaces import Discrete

CODE = (2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 0, 2, 1, 1, 3, 2)


class Lock(gym.Env[Any, Any]):
    """Pays 1 for the code's first `level` digits, or with `partial_credit` 1 for each. A wrong one ends the episode."""

    def __init__(self, level: int = len(CODE), partial_credit: bool = False) -> None:
        self.level, self.partial_credit = level, partial_credit
        self.observation_space, self.action_space = Discrete(len(CODE) + 1), Discrete(max(CODE) + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        # A new level waits for the next episode.
        self.entered, self.needed = 0, min(self.level, len(CODE))
        return self.entered, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        right = bool(action == CODE[self.entered])
        self.entered += right
        opened = self.entered == self.needed
        reward = float(right if self.partial_credit else opened)
        return self.entered, reward, opened or not right, False, {"level": self.needed}
