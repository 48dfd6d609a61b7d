"""Parallelised Q-network (Gallici et al., 2025): Q-learning on fresh rollouts, without a replay or a target network."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.learning import EpsilonGreedy, Measured, QNetwork, Tree, of_action, q_loss, with_layer_norm
from ding_like.policy.common_settings import ATARI, DUELING_KEYS, falling

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"eval": {"stop_value": 500}},
    ATARI: {
        "max_env_step": 10_000_000,
        "env": {"num": 128, "clip_reward": 1.0},
        "model": {"hidden": [512], "scale_inputs": False},
        "collect": {"n_sample": 4096, "eps": {"end": 0.001, "fraction": 0.1}},
        "learn": {"epochs": 2, "learning_rate": 2.5e-4},
        "eval": {"every": 250_000, "episodes": 5},
    },
}


class PQNPolicy(EpsilonGreedy):
    """Regresses on Q(λ) returns, with `learn.gae_lambda` as λ. Layer norm keeps that stable."""

    name = config_from = "pqn"
    # With the best action's value as a state's, GAE's `ret` is the Q(λ) return.
    value_output = "q"
    config_keys: ClassVar = DUELING_KEYS
    config_defaults: ClassVar = {
        "max_env_step": 500_000,
        "env": {"num": 32},
        "model": {"hidden": [128, 128], "activation": "relu", "dueling": False},
        "collect": {"n_sample": 1024, "eps": {"end": 0.05, "fraction": 0.3}},
        "learn": {
            "batch_size": 128,
            "epochs": 4,
            "gae_lambda": 0.65,
            "learning_rate": falling(5e-4),
            "max_grad_norm": 10.0,
        },
    }
    config_presets: ClassVar = _PRESETS

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        body, features = with_layer_norm(*self.encoder_with_size(encoder, hidden=()), self.cfg.model)
        return QNetwork(body, features, self.outputs["q"][0], self.cfg.model)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        return q_loss(F.mse_loss, [of_action(self.forward(batch)["q"], batch["action"])], batch["ret"], None)
