"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form: one gradient step for each short rollout."""

from typing import Any, ClassVar

from torch import Tensor

from ding_like.learning import (
    Measured,
    StochasticActor,
    Tree,
    actor_critic_loss,
    advantages_in,
)
from ding_like.policy.common_settings import ACTOR_CRITIC_KEYS, ATARI, ATARI_ON_POLICY, without_input_scaling

ONE_STEP_A_ROLLOUT = {"batch_size": None, "epochs": 1, "gae_lambda": 1.0, "normalize_advantage": False}
_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"eval": {"stop_value": 500}},
    "Acrobot-v1": {"env": {"num": 16, "normalize": True}, "collect": {"n_sample": 80}},
    ATARI: {
        **ATARI_ON_POLICY,
        "env": {"num": 16, "clip_reward": 1.0},
        "collect": {"n_sample": 80},
        "learn": {"entropy_weight": 0.01, "value_weight": 0.25},
    },
}


class A2CPolicy(StochasticActor):
    """Advantage actor-critic, for every kind of action, with or without a recurrent model."""

    name = config_from = "a2c"
    adam_betas, adam_eps = (0.0, 0.99), 1e-5  # without momentum Adam is RMSprop, with its first steps unbiased
    config_keys: ClassVar = ACTOR_CRITIC_KEYS
    config_defaults: ClassVar = {
        "max_env_step": 500_000,
        "collect": {"n_sample": 40},
        "learn": {**ONE_STEP_A_ROLLOUT, "learning_rate": 7e-4},
    }
    config_by_spaces: ClassVar = {
        "continuous actions": {"env": {"normalize": True}},
        "large images": {"model": {"shared": True}, "learn": {"entropy_weight": 0.01}},
    }
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        out = self.forward(batch)
        logp, entropy = self.distribution.score(out, batch["action"])
        policy_loss = -(advantages_in(batch, self.cfg.learn) * logp).mean()
        return actor_critic_loss(policy_loss, out["value"], batch["ret"], entropy, self.cfg.learn)
