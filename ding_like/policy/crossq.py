"""CrossQ (Bhatt et al., 2024): SAC without target networks, which batch renormalisation keeps stable."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from ding_like.config import Count, Key
from ding_like.learning import Measured, RenormMlp, SoftActor, Tree, actor_with_q, evaluating, q_loss
from ding_like.policy.common_settings import (
    ACTOR_RATE_KEYS,
    DELAY_KEYS,
    MUJOCO,
    MUJOCO_FROM_REPLAY,
    Q_CRITIC_DEFAULTS,
    SOFT_ACTOR_BY_SPACES,
    without_input_scaling,
)

_PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"max_env_step": 10_000, "eval": {"every": 1000}},
    MUJOCO: MUJOCO_FROM_REPLAY,
}


class CrossQPolicy(SoftActor):
    """The critics see the stored and the next actions in one batch, so that both share their statistics."""

    name = config_from = "crossq"
    adam_betas = (0.5, 0.999)
    config_keys: ClassVar = {**ACTOR_RATE_KEYS, **DELAY_KEYS, "model.critic_width": Key(256, Count)}
    config_defaults: ClassVar = {
        **Q_CRITIC_DEFAULTS,
        "learn": {"batch_size": 256, "updates": 4, "learning_rate": 1e-3, "policy_delay": 3, "max_grad_norm": None},
    }
    config_by_spaces: ClassVar = SOFT_ACTOR_BY_SPACES
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        wide = [self.cfg.model.critic_width] * len(self.cfg.model.hidden)
        return actor_with_q(self, encoder, self.stock_actions.size, mlp=RenormMlp, critic_hidden=wide)

    def actor_period(self) -> int:
        return int(self.cfg.learn.policy_delay)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics' loss. The actor's statistics stay as they are."""
        actions, critic = self.stock_actions, self.model.get_submodule("critic")
        with torch.no_grad(), evaluating(self.model, except_for=critic.modules()):
            next_action, logp = actions.candidates(self.forward(batch, "next_"))
        both = tree_map(lambda *pair: torch.cat(pair), self.critic_input(batch), self.critic_input(batch, "next_"))
        values = [it.chunk(2) for it in actions.values(self.model, both, torch.cat([batch["action"], next_action]))]
        with torch.no_grad():
            target = self.bootstrapped(batch, self.soft_value(self.cautious_value([it[1] for it in values]), logp))
        qs = [actions.taken(it[0], batch["action"]) for it in values]
        loss, measured = q_loss(F.mse_loss, qs, target, batch.get("importance"))
        return loss / 2, measured

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        with evaluating(self.model.get_submodule("critic")):
            return super().actor_loss(batch, progress)
