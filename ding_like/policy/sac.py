"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config import Key, Number, Positive, Scheduled
from ding_like.learning import (
    Array,
    FlatWeights,
    Measured,
    Target,
    Tree,
    actor_with_q,
    count_actions,
    critic_then_actor,
    normal_and_uniform,
    q_loss,
    q_values,
    squash,
    squashed_sample,
)
from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.policy.common_settings import (
    MUJOCO,
    MUJOCO_FROM_REPLAY,
    Q_CRITIC_BY_SPACES,
    Q_CRITIC_DEFAULTS,
    Q_CRITIC_KEYS,
    without_input_scaling,
)

_PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"max_env_step": 20_000, "learn": {"learning_rate": 1e-3}, "eval": {"every": 1000}},
    MUJOCO: MUJOCO_FROM_REPLAY,
}

LOG_STD_RANGE = -20, 2


class SACPolicy(Policy):
    """Soft actor-critic, for a Box of actions with finite bounds."""

    name = config_from = "sac"
    off_policy = warms_up_at_random = has_q_critic = True
    config_keys: ClassVar = {
        **Q_CRITIC_KEYS,
        "learn.temperature": Key(1.0, Positive),
        "learn.temperature_learning_rate": Key(None, Scheduled | None),
        "learn.target_entropy": Key(None, Number | None),
    }
    config_defaults: ClassVar = Q_CRITIC_DEFAULTS
    config_by_spaces: ClassVar = Q_CRITIC_BY_SPACES
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = count_actions(self.spaces.action, "SAC")
        return {"mean": (self._actions,), "log_std": (self._actions,)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self._actions)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return normal_and_uniform(rng, steps, self._actions)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        if kwargs["at_random"]:
            return {"action": noise[:, 1]}
        return {"action": np.tanh(out["mean"] + np.exp(out["log_std"].clip(*LOG_STD_RANGE)) * noise[:, 0])}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = squash(out["mean"])
        return action

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        return self._sample(out)[0]

    def start_learning(self, weights: FlatWeights) -> None:
        self.stock_target = Target(weights)
        self._log_temperature = weights.flat.new_full((), math.log(self.cfg.learn.temperature)).requires_grad_()
        self._entropy = weights.flat.new_zeros(())

    def list_objectives(self) -> list[Objective]:
        learn, rate = self.cfg.learn, self.cfg.learn.temperature_learning_rate
        shared = self.model, learn, (self.loss, self.actor_loss), lambda: self.stock_target.follow(learn.tau)
        if rate is None:
            return critic_then_actor(*shared, self._log_temperature)
        own = Objective(
            lambda batch, progress: (self._temperature_loss(self._entropy), {}),
            [self._log_temperature],
            "temperature",
            learning_rate=rate,
        )
        return [*critic_then_actor(*shared), own]

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics' loss."""
        with torch.no_grad():
            action, logp = self._sample(self.forward(batch, "next_"))
            next_q = reduce(torch.minimum, q_values(self.stock_target.model, batch["next_obs"], action))
            target = self.bootstrapped(batch, next_q - self._log_temperature.exp() * logp)
        qs = q_values(self.model, batch["obs"], batch["action"])
        loss, measured = q_loss(F.mse_loss, qs, target, batch.get("importance"))
        return loss / 2, measured

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The actor's loss, plus the temperature's unless that has a learning rate, and so a step, of its own."""
        action, logp = self._sample(self.forward(batch))
        q = reduce(torch.minimum, q_values(self.model, batch["obs"], action))
        temperature, entropy = self._log_temperature.detach().exp(), -logp.mean()
        loss = -(q.mean() + temperature * entropy)
        measured = {"policy_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.cfg.learn.temperature_learning_rate is None:
            return loss + self._temperature_loss(entropy.detach()), measured
        self._entropy.copy_(entropy.detach())
        return loss, measured

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.stock_target.dump(), "log_temperature": self._log_temperature.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stock_target.load(state["target"])
        self._log_temperature.detach().fill_(state["log_temperature"])

    def _temperature_loss(self, entropy: Tensor) -> Tensor:
        """The temperature rises while the entropy is below its target."""
        wanted = self.cfg.learn.target_entropy
        loss: Tensor = self._log_temperature * (entropy - (-self._actions if wanted is None else wanted))
        return loss

    def _sample(self, out: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return squashed_sample(out["mean"], out["log_std"].clamp(*LOG_STD_RANGE), torch.randn_like(out["mean"]))
