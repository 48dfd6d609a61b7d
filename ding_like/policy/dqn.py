"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config import Count, Every, Key
from ding_like.learning import EpsilonGreedy, FlatWeights, Measured, QNetwork, Target, Tree, of_action, q_loss
from ding_like.policy.common_settings import (
    ATARI,
    ATARI_FROM_REPLAY,
    DUELING_KEYS,
    SEQUENCES_FROM_REPLAY,
    TARGET_KEYS,
    falling,
    without_input_scaling,
)

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "max_env_step": 50_000,
        "model": {"hidden": [128, 128]},
        "collect": {"n_sample": 128, "eps": {"end": 0.04, "fraction": 0.16}},
        "learn": {"updates": 64, "learning_rate": 1e-3, "target_update": 128},
        "eval": {"every": 1024, "stop_value": 500},
    },
    "Acrobot-v1|LunarLander-v3": {
        "collect": {"n_sample": 8, "eps": {"end": 0.1, "fraction": 0.12}},
        "learn": {"batch_size": 128, "updates": 8, "learning_rate": 6.3e-4, "target_update": 250},
        "replay": {"size": 50_000, "warmup": 0},
    },
    # Without n-step returns DQN seldom finds the goal.
    # DQN explores here through optimism about untried actions, which a dueling head would spread over all actions.
    "MountainCar-v0": {
        "max_env_step": 120_000,
        "env": {"normalize": "obs"},
        "model": {"hidden": [128, 128], "dueling": False},
        "collect": {"n_sample": 16, "eps": {"end": 0.02, "fraction": 0.05}},
        "learn": {"batch_size": 128, "learning_rate": falling(1e-3), "double_q": False, "target_update": 600},
        "replay": {"size": 50_000, "nstep": 5},
    },
    ATARI: ATARI_FROM_REPLAY,
}


class DQNPolicy(EpsilonGreedy):
    """Epsilon-greedy over Discrete actions, with the Huber loss and a target network."""

    name = config_from = "dqn"
    off_policy = True
    config_keys: ClassVar = {
        **TARGET_KEYS,
        **DUELING_KEYS,
        "learn.double_q": Key(True),
        "learn.target_update": Key(1000, Count),
    }
    config_defaults: ClassVar = {
        "model": {"hidden": [256, 256], "activation": "relu"},
        "collect": {"n_sample": 32},
        "learn": {"updates": 8, "learning_rate": 5e-4, "max_grad_norm": 10.0},
    }
    config_by_spaces: ClassVar = {
        "small observations": {"learn": {"learning_rate": falling(1e-3), "target_update": 250}},
        "large images": {"learn": {"batch_size": 32, "learning_rate": 1e-4}},
        "memory": SEQUENCES_FROM_REPLAY,
    }
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return QNetwork(*self.encoder_with_size(encoder), self.outputs["q"][0], self.cfg.model)

    def start_learning(self, weights: FlatWeights) -> None:
        self.stock_target, self._target_is_due = Target(weights), Every(self.cfg.learn.target_update)

    def before_updates(self, env_step: int) -> None:
        if self._target_is_due(env_step):
            self.stock_target.follow(self.cfg.learn.tau)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        with torch.no_grad():
            next_q = self.forward(batch, "next_", self.stock_target.model)["q"]
            chooser = self.forward(batch, "next_")["q"] if self.cfg.learn.double_q else None
            target = self.bootstrapped(batch, best_value(next_q, chooser))
        q = of_action(self.forward(batch)["q"], batch["action"])
        return q_loss(F.smooth_l1_loss, [q], target, batch.get("importance"))

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.stock_target.dump(), "target_step": self._target_is_due.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stock_target.load(state["target"])
        self._target_is_due(state["target_step"])


def best_value(next_q: Tensor, chooser: Tensor | None) -> Tensor:
    """`next_q [B, A]` is the target network's. In double Q-learning `chooser [B, A]` picks the action to value."""
    return next_q.amax(-1) if chooser is None else of_action(next_q, chooser.argmax(-1))
