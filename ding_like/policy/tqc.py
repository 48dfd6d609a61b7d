"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose targets leave out the critics' highest quantiles."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ding_like.config import Count, CountOrZero, Key
from ding_like.errors import ConfigError
from ding_like.learning import Measured, Tree, actor_with_q, mean_by_importance, quantile_huber
from ding_like.policy.common_settings import MUJOCO, MUJOCO_FROM_REPLAY, QUANTILE_KEYS, without_input_scaling
from ding_like.policy.sac import SACPolicy

_PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"max_env_step": 20_000, "learn": {"learning_rate": 1e-3}, "eval": {"every": 1000}},
    MUJOCO: MUJOCO_FROM_REPLAY,
}
_FETCH_REACH = {
    "max_env_step": 20_000,
    "model": {"hidden": [64, 64]},
    "learn": {"learning_rate": 1e-3, "discount": 0.95},
    "replay": {"hindsight": True},
    "eval": {"every": 2000},
}


class TQCPolicy(SACPolicy):
    """Each critic gives `model.quantiles` quantiles of the return, in the last dimension."""

    name = config_from = "tqc"
    config_keys: ClassVar = {
        **QUANTILE_KEYS,
        "model.critics": Key(2, Annotated[Count, Field(le=100)]),
        "learn.dropped_quantiles": Key(2, CountOrZero),
    }
    config_presets: ClassVar = {**without_input_scaling(_PRESETS), r"FetchReach-v\d": _FETCH_REACH}

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.cfg.learn.dropped_quantiles >= self.cfg.model.quantiles:
            raise ConfigError("learn.dropped_quantiles counts for each critic, and must be below model.quantiles")
        shapes = super().output_shapes()
        self.critic_shape = (*self.critic_shape, self.cfg.model.quantiles)
        return shapes

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self.stock_actions.size, self.cfg.model.critics)

    def cautious_value(self, values: list[Tensor]) -> Tensor:
        """The actor goes by all quantiles, since the targets have been cautious already."""
        return torch.cat(values, -1).mean(-1)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics' loss."""
        with torch.no_grad():
            next_values, logp = self.next_values(batch)
            kept = len(next_values) * (self.cfg.model.quantiles - self.cfg.learn.dropped_quantiles)
            lowest = torch.cat(next_values, -1).topk(kept, largest=False, sorted=False).values
            targets = self.bootstrapped(batch, self.soft_value(lowest, logp))
        quantiles = torch.stack(self.taken_values(batch), 1)
        loss, measured = mean_by_importance(quantile_huber(quantiles, targets), batch)
        return loss, {"q": quantiles.mean(), **measured}
