"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config import Key, NonNegative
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
)
from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.policy.common_settings import (
    ACTOR_RATE_KEYS,
    DELAY_KEYS,
    MUJOCO,
    MUJOCO_FROM_REPLAY,
    Q_CRITIC_BY_SPACES,
    Q_CRITIC_DEFAULTS,
    TARGET_KEYS,
    without_input_scaling,
)

_PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {
        "max_env_step": 20_000,
        "learn": {"learning_rate": 1e-3, "discount": 0.98},
        "eval": {"every": 1000},
    },
    MUJOCO: MUJOCO_FROM_REPLAY,
}


class TD3Policy(Policy):
    """Twin delayed DDPG, for a Box of actions with finite bounds."""

    name = config_from = "td3"
    off_policy = warms_up_at_random = has_q_critic = True
    config_keys: ClassVar = {
        **TARGET_KEYS,
        **ACTOR_RATE_KEYS,
        **DELAY_KEYS,
        "collect.noise": Key(0.1, NonNegative),
        "learn.target_noise": Key(0.2, NonNegative),
        "learn.target_noise_clip": Key(0.5, NonNegative),
    }
    config_defaults: ClassVar = Q_CRITIC_DEFAULTS
    config_by_spaces: ClassVar = Q_CRITIC_BY_SPACES
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = count_actions(self.spaces.action, "TD3")
        return {"mean": (self._actions,)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self._actions)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return normal_and_uniform(rng, steps, self._actions)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        if kwargs["at_random"]:
            return {"action": noise[:, 1]}
        return {"action": (self.exploit(out) + self.cfg.collect.noise * noise[:, 0]).clip(-1, 1)}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = squash(out["mean"])
        return action

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        return torch.clamp(out["mean"].tanh() + self.cfg.collect.noise * torch.randn_like(out["mean"]), -1, 1)

    def start_learning(self, weights: FlatWeights) -> None:
        self.stock_target = Target(weights)

    def list_objectives(self) -> list[Objective]:
        learn, losses = self.cfg.learn, (self.loss, self.actor_loss)
        return critic_then_actor(
            self.model, learn, losses, lambda: self.stock_target.follow(learn.tau), every=learn.policy_delay
        )

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics' loss. Noise on the next action keeps the actor from exploiting a narrow peak in their error."""
        learn, delayed, clip = self.cfg.learn, self.stock_target.model, self.cfg.learn.target_noise_clip
        with torch.no_grad():
            action = self.forward(batch, "next_", delayed)["mean"].tanh()
            noise = (learn.target_noise * torch.randn_like(action)).clamp(-clip, clip)
            next_qs = q_values(delayed, self.critic_input(batch, "next_", delayed), (action + noise).clamp(-1, 1))
            target = self.bootstrapped(batch, reduce(torch.minimum, next_qs))
        qs = q_values(self.model, self.critic_input(batch), batch["action"])
        return q_loss(F.mse_loss, qs, target, batch.get("importance"))

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        return -q_values(self.model, self.critic_input(batch), self.forward(batch)["mean"].tanh())[0].mean(), {}

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.stock_target.dump()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stock_target.load(state["target"])
