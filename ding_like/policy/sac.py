"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018), also for discrete actions."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.learning import FlatWeights, Measured, SoftActor, Target, Tree, actor_with_q, q_loss
from ding_like.policy.common_settings import (
    ACTOR_RATE_KEYS,
    MUJOCO,
    MUJOCO_FROM_REPLAY,
    Q_CRITIC_DEFAULTS,
    SOFT_ACTOR_BY_SPACES,
    TARGET_KEYS,
    without_input_scaling,
)

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "model": {"hidden": [128, 128]},
        "collect": {"n_sample": 16},
        "learn": {"batch_size": 128, "updates": 8, "learning_rate": 1e-3, "tau": 0.01, "temperature": 0.1},
        "eval": {"every": 2000, "stop_value": 500},
    },
    "Pendulum-v1": {"max_env_step": 20_000, "learn": {"learning_rate": 1e-3}, "eval": {"every": 1000}},
    MUJOCO: MUJOCO_FROM_REPLAY,
}


class SACPolicy(SoftActor):
    """Two critics, which learn towards the lower of their target networks' values."""

    name = config_from = "sac"
    config_keys: ClassVar = {**TARGET_KEYS, **ACTOR_RATE_KEYS}
    config_defaults: ClassVar = Q_CRITIC_DEFAULTS
    config_by_spaces: ClassVar = SOFT_ACTOR_BY_SPACES
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self.stock_actions.size)

    def start_learning(self, weights: FlatWeights) -> None:
        super().start_learning(weights)
        self.stock_target = Target(weights)

    def after_actor_step(self) -> None:
        self.stock_target.follow(self.cfg.learn.tau)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics' loss."""
        with torch.no_grad():
            next_values, logp = self.next_values(batch)
            target = self.bootstrapped(batch, self.soft_value(self.cautious_value(next_values), logp))
        loss, measured = q_loss(F.mse_loss, self.taken_values(batch), target, batch.get("importance"))
        return loss / 2, measured

    def next_values(self, batch: Tree) -> tuple[list[Tensor], Tensor]:
        """Each target critic's values for the policy's next actions, and their log-probabilities."""
        action, logp = self.stock_actions.candidates(self.forward(batch, "next_"))
        target = self.stock_target.model
        return self.stock_actions.values(target, self.critic_input(batch, "next_", target), action), logp

    def taken_values(self, batch: Tree) -> list[Tensor]:
        """Each critic's values for the stored actions."""
        values = self.stock_actions.values(self.model, self.critic_input(batch), batch["action"])
        return [self.stock_actions.taken(own, batch["action"]) for own in values]

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.stock_target.dump(), **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.stock_target.load(state["target"])
