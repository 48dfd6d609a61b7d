"""Settings for particular envs."""

import re
from typing import Any

from ding_like.config.layers import merged

_ATARI = r"ALE/\w+-v5|\w+NoFrameskip-v4"
_MUJOCO = r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer|Walker2d)-v[45]"
_ATARI_ON_POLICY = {
    "max_env_step": 10_000_000,
    "model": {"hidden": [], "shared": True},
    "eval": {"every": 250_000, "episodes": 5},
}


def _falling(start: float) -> dict[str, float]:
    return {"start": start, "end": 0.0}


# They start from RL Baselines3 Zoo's and CleanRL's settings. A key is a pattern of env ids.
_PPO: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "max_env_step": 100_000,
        "collect": {"n_sample": 256},
        "learn": {
            "batch_size": 256,
            "epochs": 20,
            "discount": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": _falling(1e-3),
            "clip_ratio": _falling(0.2),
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
            "learning_rate": _falling(5e-4),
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
    # It has to see a fall coming from further off.
    "Hopper-v[45]": {
        "max_env_step": 1_000_000,
        "env": {"normalize": True},
        "model": {"hidden": [128, 128], "log_std": -0.5},
        "learn": {"batch_size": 128, "learning_rate": _falling(3e-4), "discount": 0.995, "gae_lambda": 0.98},
        "eval": {"every": 100_000},
    },
    _MUJOCO: {
        "max_env_step": 1_000_000,
        "env": {"normalize": True},
        "model": {"log_std": -1.0},
        "learn": {"learning_rate": _falling(3e-4)},
        "eval": {"every": 100_000},
    },
    _ATARI: {
        **_ATARI_ON_POLICY,
        "env": {"clip_reward": 1.0},
        "collect": {"n_sample": 1024},
        "learn": {
            "batch_size": 256,
            "epochs": 4,
            "learning_rate": _falling(2.5e-4),
            "clip_ratio": 0.1,
            "entropy_weight": 0.01,
        },
    },
}

_DQN: dict[str, dict[str, Any]] = {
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
    # It explores by its optimism about untried actions, which a dueling head would spread over all of them.
    "MountainCar-v0": {
        "max_env_step": 120_000,
        "env": {"normalize": "obs"},
        "model": {"hidden": [128, 128], "dueling": False},
        "collect": {"n_sample": 16, "eps": {"end": 0.02, "fraction": 0.05}},
        "learn": {"batch_size": 128, "learning_rate": _falling(1e-3), "double_q": False, "target_update": 600},
        "replay": {"size": 50_000},
    },
    _ATARI: {
        "max_env_step": 10_000_000,
        "env": {"clip_reward": 1.0},
        "model": {"hidden": []},
        "collect": {"n_sample": 8, "eps": {"end": 0.01}},
        "learn": {"batch_size": 32, "updates": 2, "learning_rate": 1e-4},
        "replay": {"warmup": 20_000},
        "eval": {"every": 250_000, "episodes": 5},
    },
}

_A2C: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"eval": {"stop_value": 500}},
    "Acrobot-v1": {"env": {"num": 16, "normalize": True}, "collect": {"n_sample": 80}},
    _ATARI: {
        **_ATARI_ON_POLICY,
        "env": {"num": 16, "clip_reward": 1.0},
        "collect": {"n_sample": 80},
        "learn": {"entropy_weight": 0.01, "value_weight": 0.25},
    },
}

_IMPALA: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"eval": {"stop_value": 500}},
    _ATARI: {
        **_ATARI_ON_POLICY,
        "env": {"num": 32, "normalize": False, "clip_reward": 1.0},
        "collect": {"n_sample": 640},
        "learn": {"learning_rate": _falling(6e-4), "value_weight": 0.25},
    },
}

_MUJOCO_FROM_REPLAY = {"max_env_step": 1_000_000, "replay": {"warmup": 10_000}, "eval": {"every": 25_000}}
_SAC: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"max_env_step": 20_000, "learn": {"learning_rate": 1e-3}, "eval": {"every": 1000}},
    _MUJOCO: _MUJOCO_FROM_REPLAY,
}

_TD3: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {
        "max_env_step": 20_000,
        "learn": {"learning_rate": 1e-3, "discount": 0.98},
        "eval": {"every": 1000},
    },
    _MUJOCO: _MUJOCO_FROM_REPLAY,
}

_PRESETS = {"ppo": _PPO, "a2c": _A2C, "impala": _IMPALA, "dqn": _DQN, "sac": _SAC, "td3": _TD3}
_STOCK_ONLY: dict[str, dict[str, Any]] = {"dqn": {"MountainCar-v0": {"replay": {"nstep": 5}}}}
"""What only a stock pipeline adds, since a script's own loss or pusher may not take it."""


def preset_for(algo: str, env_id: str, stock_only: bool = False) -> dict[str, Any]:
    presets, name = (_STOCK_ONLY if stock_only else _PRESETS).get(algo, {}), env_id.rpartition(":")[2]
    found = next((preset for pattern, preset in presets.items() if re.fullmatch(pattern, name, re.IGNORECASE)), {})
    # Their settings were chosen for inputs as they come, or as env.normalize gives them.
    return merged({"model": {"scale_inputs": False}}, found) if found and not stock_only else found
