"""Quantile regression DQN (Dabney et al., 2018): DQN that learns quantiles of the return, and acts on their mean."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ding_like.learning import Measured, QuantileNetwork, Tree, mean_by_importance, of_action, quantile_huber
from ding_like.policy.common_settings import ATARI, ATARI_FROM_REPLAY, QUANTILE_KEYS, falling
from ding_like.policy.dqn import DQNPolicy

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "max_env_step": 50_000,
        "model": {"hidden": [128, 128], "quantiles": 10},
        "collect": {"n_sample": 128, "eps": {"end": 0.04, "fraction": 0.16}},
        "learn": {"updates": 64, "learning_rate": falling(1e-3), "target_update": 128},
        "eval": {"every": 1024, "stop_value": 500},
    },
    "Acrobot-v1|LunarLander-v3": {
        "model": {"hidden": [128, 128]},
        "collect": {"n_sample": 8, "eps": {"end": 0.1, "fraction": 0.12}},
        "learn": {"batch_size": 128, "updates": 4, "learning_rate": falling(1e-3), "target_update": 250},
        "replay": {"size": 50_000, "nstep": 3},
    },
    ATARI: {
        **ATARI_FROM_REPLAY,
        "model": {"hidden": [], "quantiles": 200, "scale_inputs": False},
        "learn": {"batch_size": 32, "updates": 2, "learning_rate": 5e-5, "target_update": 10_000},
    },
}


class QRDQNPolicy(DQNPolicy):
    """Its model also gives `quantiles [B, A, model.quantiles]`, whose mean is `q`."""

    name = config_from = "qrdqn"
    config_keys: ClassVar = QUANTILE_KEYS
    config_presets: ClassVar = _PRESETS

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().output_shapes()
        return {**shapes, "quantiles": (*shapes["q"], self.cfg.model.quantiles)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return QuantileNetwork(*self.encoder_with_size(encoder), self.outputs["q"][0], self.cfg.model)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        with torch.no_grad():
            following = self.forward(batch, "next_", self.stock_target.model)
            chooser = self.forward(batch, "next_") if self.cfg.learn.double_q else following
            targets = self.bootstrapped(batch, of_action(following["quantiles"], chooser["q"].argmax(-1)))
        quantiles = of_action(self.forward(batch)["quantiles"], batch["action"])
        # The paper sums over the model's quantiles.
        loss, measured = mean_by_importance(quantile_huber(quantiles[:, None], targets) * quantiles.shape[-1], batch)
        return loss, {"q": quantiles.mean(), **measured}
