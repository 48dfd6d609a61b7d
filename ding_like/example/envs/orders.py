"""An env with a discrete and a continuous part in each action: whom to order from, and how much."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

DAYS, SUPPLIERS, SALE_PRICE = 10, 3, 3.0


class Orders(gym.Env[Any, Any]):
    """Each day shows the demand and the suppliers' prices, and one supplier is closed. What is not sold perishes.

    It is best to order the demand from the cheaper open supplier. On average that is 5 units at 1, so 100 an episode.
    """

    def __init__(self) -> None:
        self.observation_space = Dict(demand=Box(2, 8, ()), prices=Box(0, SALE_PRICE, (SUPPLIERS,)))
        self.action_space = Dict(supplier=Discrete(SUPPLIERS), quantity=Box(0, 10, ()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day = 0
        return self._new_day()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.is_open[action["supplier"]]
        bought = float(action["quantity"])
        profit = SALE_PRICE * min(bought, self.demand) - self.prices[action["supplier"]] * bought
        self.day += 1
        obs, info = self._new_day()
        return obs, profit, False, self.day == DAYS, info

    def _new_day(self) -> tuple[Any, dict[str, Any]]:
        self.demand, self.prices = self.np_random.uniform(2, 8), self.np_random.uniform(0, SALE_PRICE, SUPPLIERS)
        self.is_open = np.arange(SUPPLIERS) != self.np_random.integers(SUPPLIERS)
        obs = {"demand": np.array(self.demand, np.float32), "prices": self.prices.astype(np.float32)}
        return obs, {"action_mask": {"supplier": self.is_open}}
