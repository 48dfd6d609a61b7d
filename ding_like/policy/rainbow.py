"""Rainbow (Hessel et al., 2018): a categorical, noisy, dueling and double DQN, with n-step returns and priorities."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ding_like.config import Count, Key, NonNegative
from ding_like.errors import ConfigError
from ding_like.learning import (
    Array,
    FlatWeights,
    Measured,
    Noisy,
    NoisyCategoricalNetwork,
    Tree,
    mean_by_importance,
    of_action,
    projected,
)
from ding_like.policy.common_settings import ATARI, ATARI_FROM_REPLAY, falling
from ding_like.policy.dqn import DQNPolicy

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "max_env_step": 50_000,
        "learn": {"learning_rate": falling(1e-3), "target_update": 250},
        "eval": {"every": 1024, "stop_value": 500},
    },
    # The rare crash has by far the largest return, so finer atoms are worth clipping it.
    "LunarLander-v3": {
        "max_env_step": 300_000,
        "env": {"scale_returns_to": 15},
        "learn": {"updates": 12, "discount": 0.995, "learning_rate": falling(1e-3), "target_update": 250},
        "replay": {"nstep": 5},
        "eval": {"every": 25_000},
    },
    ATARI: {
        **ATARI_FROM_REPLAY,
        "env": {"clip_reward": 1.0, "scale_returns_to": None},
        "model": {"hidden": []},
        "collect": {"n_sample": 8},
        "learn": {"batch_size": 32, "updates": 2, "learning_rate": 6.25e-5, "target_update": 8000},
    },
}


class RainbowPolicy(DQNPolicy):
    """It explores by `noisy_q`, the mean under `log_p [B, A, model.atoms]`, and is evaluated by `q`."""

    name = config_from = "rainbow"
    needs_eps, warms_up_at_random = False, True
    masked_outputs = ("q", "noisy_q")
    adam_eps = 1.5e-4
    config_keys: ClassVar = {
        "model.atoms": Key(51, Annotated[Count, Field(ge=2, le=1000)]),
        "model.lowest_return": Key(-10.0),
        "model.highest_return": Key(10.0),
        "model.sigma": Key(0.5, NonNegative),
    }
    # Rewards are scaled so that the returns fill half of the atoms' range, whatever the env's units.
    config_defaults: ClassVar = {
        "env": {"scale_returns_to": 5},
        "model": {"hidden": [128], "actor_hidden": [128], "critic_hidden": [128], "activation": "relu"},
        "collect": {"n_sample": 32},
        "learn": {"updates": 8, "learning_rate": 5e-4, "max_grad_norm": 10.0},
        "replay": {"nstep": 3, "prioritized": True, "alpha": 0.5},
    }
    config_presets: ClassVar = _PRESETS

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        model, actions = self.cfg.model, super().output_shapes()["q"]
        if model.lowest_return >= model.highest_return:
            raise ConfigError("model.lowest_return must be below model.highest_return")
        self._atoms = torch.linspace(model.lowest_return, model.highest_return, model.atoms)
        return {"q": actions, "noisy_q": actions, "log_p": (*actions, model.atoms)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        encoder, features = self.encoder_with_size(encoder)
        return NoisyCategoricalNetwork(encoder, features, self.outputs["q"][0], self._atoms.clone(), self.cfg.model)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        return super().explore({"q": out["noisy_q"]}, noise, eps=float(kwargs["at_random"]))

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        return out["noisy_q"].argmax(-1)

    def start_learning(self, weights: FlatWeights) -> None:
        super().start_learning(weights)
        self._atoms = self._atoms.to(weights.flat.device)
        for module in self.stock_target.model.modules():
            if isinstance(module, Noisy):
                module.train()

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        with torch.no_grad():
            following = self.forward(batch, "next_", self.stock_target.model)
            chooser = self.forward(batch, "next_") if self.cfg.learn.double_q else following
            p = of_action(following["log_p"], chooser["noisy_q"].argmax(-1)).exp()
            returns = self.bootstrapped(batch, self._atoms.expand_as(p))
            target = projected(p, returns, self.cfg.model.lowest_return, self.cfg.model.highest_return)
        log_p = of_action(self.forward(batch)["log_p"], batch["action"])
        # The divergence has the cross-entropy's gradient, but is 0 for a row that has been learned.
        loss, measured = mean_by_importance((target * (target.clamp(min=1e-30).log() - log_p)).sum(-1), batch)
        return loss, {"q": (log_p.exp() * self._atoms).sum(-1).mean(), **measured}
