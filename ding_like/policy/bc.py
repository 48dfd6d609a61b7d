"""Behaviour cloning: the likeliest policy to have taken the recorded actions."""

from typing import ClassVar

from torch import Tensor, nn

from ding_like.config import Key, NonNegative
from ding_like.learning import Measured, StochasticActor, Tree, actor_alone
from ding_like.policy.common_settings import LOG_STD_KEYS, OFFLINE_BY_SPACES, OFFLINE_DEFAULTS


class BCPolicy(StochasticActor):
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
        return {name: shape for name, shape in super().output_shapes().items() if name != "value"}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_alone(self, encoder, self.distribution.size)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        learn, out = self.cfg.learn, self.forward(batch)
        if "log_std" in out:  # for a heuristic without noise it would fall for ever, and nothing could explore from it
            out = {**out, "log_std": out["log_std"].clamp(min=learn.min_log_std)}
        logp, entropy = self.distribution.score(out, batch["action"])
        policy_loss = -logp.mean()
        return policy_loss - learn.entropy_weight * entropy, {"policy_loss": policy_loss, "entropy": entropy}
