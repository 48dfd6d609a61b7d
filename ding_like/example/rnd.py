"""Random network distillation (Burda et al., 2018), as a middleware.

Add it to any stock algorithm with `use: [ding_like.example.rnd:novelty_bonus]`.
"""

import math
from typing import Any

import torch
from torch import nn

from ding_like.envs import Spaces
from ding_like.errors import ConfigError
from ding_like.framework import Role, tag, task


def _network(features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 32))


@tag(Role.LEARNER, reads=["trajectories"], writes=["trajectories"])
class NoveltyBonus:
    """Pays for observations on which a predictor does not yet match a fixed random network.

    Build it after `compile_config`, which seeds torch, and use it before `gae_estimator`.
    """

    def __init__(self, features: int, weight: float, learning_rate: float, updates: int) -> None:
        self.target, self.predictor = _network(features).requires_grad_(False), _network(features)
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), learning_rate)
        self.weight, self.updates = weight, updates

    def __call__(self, ctx: Any) -> None:
        rollout = ctx.trajectories
        obs = rollout.next_obs[rollout.valid].float()
        obs = obs.reshape(len(obs), -1)
        wanted = self.target(obs)
        with torch.no_grad():
            error = (self.predictor(obs) - wanted).square().mean(-1)
        # Centred, since a bonus that is always positive would pay for never ending an episode.
        bonus = torch.zeros_like(rollout.reward)
        bonus[rollout.valid] = (error - error.mean()) / (error.std(correction=0) + 1e-8)
        rollout.reward = rollout.reward + self.weight * bonus
        task.log({"rnd/loss": error.mean().item()})

        for _ in range(self.updates):
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.predictor(obs), wanted).backward()
            self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("target", "predictor", "optimizer")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)


def novelty_bonus(cfg: Any, spaces: Spaces) -> NoveltyBonus:
    """`user.rnd` in the config may change the settings."""
    if spaces.observation.shape is None:
        raise ConfigError(f"novelty_bonus needs an observation that is one array, not {spaces.observation}")
    settings = {"weight": 0.01, "learning_rate": 1e-3, "updates": 4, **cfg.user.get("rnd", {})}
    return NoveltyBonus(math.prod(spaces.observation.shape), **settings)
