"""A board game on PettingZoo's turn-based API, and a player that never errs."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv

PLAYERS, MOST_TAKEN = ("first", "second"), 3


class Nim(AECEnv):  # type: ignore[misc]
    """The players take one to three stones in turn. Whoever takes the last one wins."""

    def __init__(self, stones: int = 21) -> None:
        self.metadata, self.possible_agents, self.most = {"name": "nim"}, list(PLAYERS), stones
        self.seen = Dict({"stones": Discrete(stones + 1), "action_mask": Box(0, 1, (MOST_TAKEN,), np.int8)})
        self.moves = Discrete(MOST_TAKEN, start=1)
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> Any:
        return self.seen

    def action_space(self, agent: str) -> Any:
        return self.moves

    def observe(self, agent: str) -> dict[str, Any]:
        return {"stones": self.stones, "action_mask": (np.arange(MOST_TAKEN) < self.stones).astype(np.int8)}

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.stones = int(self.rng.integers(self.most // 2, self.most + 1))
        self.agents, self.agent_selection = list(PLAYERS), PLAYERS[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(PLAYERS, 0), dict.fromkeys(PLAYERS, 0)
        self.terminations, self.truncations = dict.fromkeys(PLAYERS, False), dict.fromkeys(PLAYERS, False)
        self.infos: dict[str, Any] = {name: {} for name in PLAYERS}

    def step(self, action: int) -> None:
        if self.terminations[mover := self.agent_selection]:
            self._was_dead_step(action)
            return
        self.stones -= action
        self.agent_selection = other = PLAYERS[mover == PLAYERS[0]]
        if not self.stones:
            self.rewards, self.terminations = {mover: 1, other: -1}, dict.fromkeys(PLAYERS, True)
            self._accumulate_rewards()


def perfect(obs: dict[str, Any]) -> int:
    """Leaves a multiple of four whenever it can."""
    return int(obs["stones"] % (MOST_TAKEN + 1)) or 1
