"""Behaviour cloning: the likeliest policy to have taken the recorded actions."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ding_like.config import Key, NonNegative
from ding_like.learning import Array, Measured, Tree, actor_alone, distribution_for
from ding_like.learning.policy import Policy
from ding_like.policy.common_settings import LOG_STD_KEYS, OFFLINE_BY_SPACES, OFFLINE_DEFAULTS


class BCPolicy(Policy):
    """For every kind of action, with or without memory. Its network is PPO's actor, so PPO can go on from it."""

    name = config_from = "bc"
    off_policy = True
    config_keys: ClassVar = {**LOG_STD_KEYS, "learn.entropy_weight": Key(0.0, NonNegative)}
    config_defaults: ClassVar = {
        **OFFLINE_DEFAULTS,
        "max_train_iter": 20_000,
        "eval": {"every": 2000},
    }
    config_by_spaces: ClassVar = OFFLINE_BY_SPACES

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = distribution_for(self.spaces)
        return self._actions.outputs

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_alone(self, encoder, self._actions.size)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        return {"action": self._actions.sample(out, noise)[0]}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self._actions.mode(out)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        learn, out = self.cfg.learn, self.forward(batch)
        if "log_std" in out:  # for a heuristic without noise it would fall for ever, and nothing could explore from it
            out = {**out, "log_std": out["log_std"].clamp(min=learn.min_log_std)}
        logp, entropy = self._actions.score(out, batch["action"])
        policy_loss = -logp.mean()
        return policy_loss - learn.entropy_weight * entropy, {"policy_loss": policy_loss, "entropy": entropy}
