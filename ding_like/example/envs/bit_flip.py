"""A goal env from Andrychowicz et al. (2017): flip one bit a step, until all are as wanted. Chance never gets there."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary


class BitFlip(gym.Env[Any, Any]):
    def __init__(self, bits: int = 15) -> None:
        self.observation_space = Dict(achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits))
        self.action_space, self.size = Discrete(bits), bits

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.bits[action] ^= 1
        self.steps += 1
        solved = bool(self.compute_terminated(self.bits, self.goal, {}))
        return self._observe(), solved - 1.0, solved, self.steps == self.size, {"is_success": solved}

    def _observe(self) -> dict[str, Any]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}
