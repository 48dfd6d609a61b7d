"""An env of tensors: any number of copies in a few torch operations, on any device."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

STEPS = 50


class PointMass(VectorEnv[Tensor, Tensor, Any]):
    """Push a mass to the origin. Each step pays its nearness, from 0 to 1, and leaving the field ends the episode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, device: str = "cpu", dimensions: int = 2) -> None:
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = Box(-np.inf, np.inf, (2 * dimensions,))
        self.single_action_space = Box(-1, 1, (dimensions,))
        self.place, self.velocity = torch.zeros(2, num_envs, dimensions, device=device)
        self.age = torch.zeros(num_envs, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict[str, Any]]:
        # The run seeds torch's global generator for the env, so `seed` is not needed.
        self._restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self._observe(), {}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        self.velocity = 0.9 * self.velocity + 0.02 * action
        self.place, self.age = self.place + self.velocity, self.age + 1
        distance = self.place.square().mean(1).sqrt()
        terminated, truncated, final = distance > 1.5, self.age >= STEPS, self._observe()
        self._restart(terminated | truncated)
        return self._observe(), (-4 * distance).exp(), terminated, truncated, {"final_obs": final}

    def _restart(self, rows: Tensor) -> None:
        """With `where`, since indexing by a mask would wait for a GPU."""
        self.place = torch.where(rows[:, None], 2 * torch.rand_like(self.place) - 1, self.place)
        self.velocity, self.age = self.velocity * ~rows[:, None], self.age * ~rows

    def _observe(self) -> Tensor:
        return torch.cat([self.place, 5 * self.velocity], 1)
