"""Proximal policy optimisation (Schulman et al., 2017), for every kind of action, with or without memory."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ding_like.config import Key, Positive, Scheduled, scheduled
from ding_like.learning import (
    Measured,
    StochasticActor,
    Tree,
    actor_critic_loss,
    advantages_in,
)
from ding_like.policy.common_settings import (
    ACTOR_CRITIC_KEYS,
    ATARI,
    ATARI_ON_POLICY,
    MUJOCO,
    SPREAD,
    falling,
    without_input_scaling,
)

_BOARD_GAME: dict[str, Any] = {
    "env": {"num": 64, "eval_num": 25},
    "model": {"encoder": "mlp", "hidden": [256, 256], "activation": "relu"},
    "collect": {"n_sample": 4096},
    "learn": {"batch_size": 256, "epochs": 4, "learning_rate": falling(1e-3), "entropy_weight": 0.05},
    "eval": {"every": 20_000},
}
_ATARI: dict[str, Any] = {
    **ATARI_ON_POLICY,
    "env": {"clip_reward": 1.0},
    "collect": {"n_sample": 1024},
    "learn": {
        "batch_size": 256,
        "epochs": 4,
        "learning_rate": falling(2.5e-4),
        "clip_ratio": 0.1,
        "entropy_weight": 0.01,
    },
}
_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "max_env_step": 100_000,
        "collect": {"n_sample": 256},
        "learn": {
            "batch_size": 256,
            "epochs": 20,
            "discount": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": falling(1e-3),
            "clip_ratio": falling(0.2),
        },
        "eval": {"every": 2048, "stop_value": 475},
    },
    "Acrobot-v1": {
        "max_env_step": 1_000_000,
        "env": {"num": 16, "normalize": True},
        "collect": {"n_sample": 4096},
        "learn": {"epochs": 4, "gae_lambda": 0.94},
        "eval": {"every": 50_000},
    },
    "MountainCar-v0": {
        "max_env_step": 1_000_000,
        "env": {"num": 16, "normalize": True},
        "collect": {"n_sample": 256},
        "learn": {"epochs": 4, "gae_lambda": 0.98},
        "eval": {"every": 50_000},
    },
    "Pendulum-v1": {
        "env": {"num": 4},
        "collect": {"n_sample": 4096},
        "learn": {"discount": 0.9, "learning_rate": 1e-3},
    },
    "LunarLander(Continuous)?-v3": {
        "max_env_step": 1_000_000,
        "env": {"num": 16, "normalize": True},
        "collect": {"n_sample": 4096},
        "learn": {
            "batch_size": 128,
            "epochs": 4,
            "learning_rate": falling(5e-4),
            "discount": 0.999,
            "gae_lambda": 0.98,
            "entropy_weight": 0.01,
        },
        "eval": {"every": 50_000},
    },
    "BipedalWalker-v3": {
        "max_env_step": 5_000_000,
        "env": {"num": 32, "normalize": True},
        "collect": {"n_sample": 65_536},
        "learn": {"discount": 0.999, "clip_ratio": 0.18},
        "eval": {"every": 250_000},
    },
    # A higher discount, since the policy must see a fall coming from further off.
    "Hopper-v[45]": {
        "max_env_step": 1_000_000,
        "env": {"normalize": True},
        "model": {"hidden": [128, 128], "log_std": -0.5},
        "learn": {"batch_size": 128, "learning_rate": falling(3e-4), "discount": 0.995},
        "eval": {"every": 100_000},
    },
    MUJOCO: {
        "max_env_step": 1_000_000,
        "env": {"normalize": True},
        "model": {"log_std": -1.0},
        "learn": {"learning_rate": falling(3e-4)},
        "eval": {"every": 100_000},
    },
    SPREAD: {
        "max_env_step": 2_000_000,
        "env": {"num": 16, "normalize": True},
        "model": {"hidden": [128, 128]},
        "collect": {"n_sample": 1600},
        "learn": {
            "batch_size": 600,
            "epochs": 8,
            "learning_rate": falling(1e-3),
            "discount": 0.95,
            "entropy_weight": 0.01,
        },
        "eval": {"every": 100_000, "episodes": 50},
    },
    r"pettingzoo\.classic\.tictactoe_v\d:env": {**_BOARD_GAME, "max_env_step": 500_000},
    # With less entropy it meets few odd positions, and loses some of them to a random player.
    r"pettingzoo\.classic\.connect_four_v\d:env": {
        **_BOARD_GAME,
        "max_env_step": 500_000,
        "learn": {**_BOARD_GAME["learn"], "entropy_weight": 0.2, "discount": 0.9},
        "eval": {"every": 100_000},
    },
    # A third of the usual network's arithmetic, so that a CPU can train it.
    "ALE/Pong-v5": {
        **_ATARI,
        "model": {**_ATARI["model"], "cnn_channels": 16, "scale_inputs": True},
        "max_env_step": 2_000_000,
        "learn": {**_ATARI["learn"], "learning_rate": {"start": 2.5e-4, "end": 2e-4}},  # the usual run's first fifth
        "eval": {"every": 500_000, "episodes": 5},
    },
    ATARI: _ATARI,
}


class PPOPolicy(StochasticActor):
    """The clipped surrogate loss, over several passes of each rollout."""

    name = config_from = "ppo"
    keeps_logp = True  # so the ratio stays right when the collectors lag behind the learner
    adam_eps = 1e-5
    config_keys: ClassVar = {
        **ACTOR_CRITIC_KEYS,
        "learn.clip_ratio": Key(0.2, Scheduled),
        "learn.max_kl": Key(0.2, Positive | None),
    }
    config_by_spaces: ClassVar = {
        "continuous actions": {"env": {"normalize": True}},
        "large images": {"model": {"shared": True}, "learn": {"batch_size": 256, "epochs": 4, "entropy_weight": 0.01}},
    }
    config_presets: ClassVar = without_input_scaling(_PRESETS)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        learn = self.cfg.learn
        out = self.forward(batch)
        logp, entropy = self.distribution.score(out, batch["action"])

        adv, log_ratio = advantages_in(batch, learn), logp - batch["logp"]
        ratio, clip = log_ratio.exp(), scheduled(learn.clip_ratio, progress)
        clipped = ratio.clamp(1 - clip, 1 + clip)
        policy_loss = -torch.minimum(ratio * adv, clipped * adv).mean()

        loss, measured = actor_critic_loss(policy_loss, out["value"], batch["ret"], entropy, learn)
        kl_plus_one = ratio - log_ratio
        if learn.max_kl is not None:
            # The clip only stops pushing. A row that other rows' steps have carried far off needs a pull back.
            loss = loss + (kl_plus_one - (1 + learn.max_kl)).relu().mean()
        return loss, {
            **measured,
            "approx_kl": kl_plus_one.mean() - 1,
            "clip_fraction": (clipped != ratio).float().mean(),
        }
