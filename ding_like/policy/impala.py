"""IMPALA (Espeholt et al., 2018): an actor-critic whose collectors run ahead, with V-trace to correct for that."""

from typing import Any, ClassVar

from torch import Tensor

from ding_like.config import Key, Positive
from ding_like.learning import Tree, by_step, vtrace
from ding_like.policy.a2c import ONE_STEP_A_ROLLOUT, A2CPolicy
from ding_like.policy.common_settings import ATARI, ATARI_ON_POLICY, falling, without_input_scaling

_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"eval": {"stop_value": 500}},
    ATARI: {
        **ATARI_ON_POLICY,
        "env": {"num": 32, "normalize": False, "clip_reward": 1.0},
        "collect": {"n_sample": 640},
        "learn": {"learning_rate": falling(6e-4), "value_weight": 0.25},
    },
}


class IMPALAPolicy(A2CPolicy):
    """A2C's network, loss and RMSprop, on V-trace's advantages and targets."""

    name = config_from = "impala"
    keeps_logp = rescores_actions = True
    config_keys: ClassVar = {"learn.rho_clip": Key(1.0, Positive), "learn.trace_clip": Key(1.0, Positive)}
    config_defaults: ClassVar = {
        "max_env_step": 500_000,
        "env": {"num": 16, "normalize": True},
        "collect": {"n_sample": 256, "max_policy_lag": 2},
        "learn": {**ONE_STEP_A_ROLLOUT, "learning_rate": 1e-3, "entropy_weight": 0.01},
    }
    config_by_spaces: ClassVar = {"large images": {"model": {"shared": True}, "learn": {"learning_rate": 5e-4}}}
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def estimate_advantages(self, steps: Tree, envs: int) -> tuple[Tensor, Tensor]:
        learn = self.cfg.learn
        ratio = (self.distribution.score(steps, steps["action"])[0] - steps["logp"]).exp()
        adv, ret = vtrace(
            **by_step(steps, envs),
            ratio=ratio.view(-1, envs),
            discount=learn.discount,
            gae_lambda=learn.gae_lambda,
            rho_clip=learn.rho_clip,
            trace_clip=learn.trace_clip,
        )
        return adv.flatten(), ret.flatten()
