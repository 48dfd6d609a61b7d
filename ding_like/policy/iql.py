"""Implicit Q-learning (Kostrikov et al., 2022), for continuous or Discrete actions."""

from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config import Key, NonNegative, Share
from ding_like.learning import (
    ActorWithCritics,
    FlatWeights,
    Measured,
    Target,
    Tree,
    actor_with_q,
    distribution_for,
    q_loss,
    state_value_for,
)
from ding_like.learning.objective import Objective
from ding_like.policy.common_settings import LOG_STD_KEYS, OFFLINE_BY_SPACES, OFFLINE_DEFAULTS, TARGET_KEYS

_HEAVIEST = 100.0


class IQLPolicy(ActorWithCritics):
    """Values only recorded actions, and clones the better ones. Its actor and critics are SAC's, so SAC can go on."""

    name = config_from = "iql"
    config_keys: ClassVar = {
        **TARGET_KEYS,
        **LOG_STD_KEYS,
        "learn.expectile": Key(0.7, Share),
        "learn.advantage_weight": Key(1.0, NonNegative),
    }
    config_defaults: ClassVar = {**OFFLINE_DEFAULTS, "learn": {**OFFLINE_DEFAULTS["learn"], "tau": 0.005}}
    config_by_spaces: ClassVar = OFFLINE_BY_SPACES
    config_presets: ClassVar = {"Pendulum-v1": {"learn": {"advantage_weight": 3.0, "discount": 0.97, "tau": 0.02}}}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self.stock_actions.size)

    def add_to_model(self, model: nn.Module) -> None:
        if not hasattr(model, "state_value"):
            model.state_value = state_value_for(self, model)

    def start_learning(self, weights: FlatWeights) -> None:
        self.stock_target, self._cloned = Target(weights), distribution_for(self.spaces)

    def list_objectives(self) -> list[Objective]:
        return [
            Objective(
                self.loss, list(self.model.parameters()), then=lambda: self.stock_target.follow(self.cfg.learn.tau)
            )
        ]

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        model: Any = self.model
        with torch.no_grad():
            q = reduce(torch.minimum, self._taken_values(batch, self.stock_target.model))
            target = self.bootstrapped(batch, model.state_value(self.critic_input(batch, "next_"))[0].float())
        advantage = q - model.state_value(self.critic_input(batch))[0].float()
        above = self.cfg.learn.expectile
        value_loss = (torch.where(advantage > 0, above, 1 - above) * advantage * advantage).mean()
        critic_loss, measured = q_loss(F.mse_loss, self._taken_values(batch, model), target, batch.get("importance"))
        policy_loss = self._cloning_loss(batch, advantage.detach())
        return critic_loss + value_loss + policy_loss, {
            **measured,
            "value_loss": value_loss,
            "policy_loss": policy_loss,
        }

    def _taken_values(self, batch: Tree, model: nn.Module) -> list[Tensor]:
        values = self.stock_actions.values(model, self.critic_input(batch, "", model), batch["action"])
        return [self.stock_actions.taken(own, batch["action"]) for own in values]

    def _cloning_loss(self, batch: Tree, advantage: Tensor) -> Tensor:
        learn, out = self.cfg.learn, self.forward(batch)
        if "mean" in out:
            out = {"mean": out["mean"].tanh(), "log_std": out["log_std"].clamp(learn.min_log_std, 2)}
        # In units of the advantages' own size, so that one setting suits rewards of any scale.
        scaled = advantage / ((advantage * advantage).mean().sqrt() + 1e-8)
        weight: Tensor = (learn.advantage_weight * scaled).exp().clamp(max=_HEAVIEST)
        logp: Tensor = self._cloned.score(out, batch["action"])[0]
        return -(weight * logp).sum() / weight.sum()

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.stock_target.dump()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stock_target.load(state["target"])
