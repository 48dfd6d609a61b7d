"""Each algorithm's defaults where they differ from the schema's, and what a kind of spaces adds to them."""

from typing import Any

_ONE_STEP_A_ROLLOUT = {"batch_size": None, "epochs": 1, "gae_lambda": 1.0, "normalize_advantage": False}
_Q_CRITICS = {
    "env": {"num": 4},
    "model": {"hidden": [256, 256], "activation": "relu"},
    "collect": {"n_sample": 4},
    "learn": {"batch_size": 256, "updates": 4, "tau": 0.005, "max_grad_norm": None},
    "replay": {"size": 1_000_000},
    "eval": {"every": 5000},
    "checkpoint": {"every": 20_000},
}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "a2c": {
        "max_env_step": 500_000,
        "collect": {"n_sample": 40},
        "learn": {**_ONE_STEP_A_ROLLOUT, "learning_rate": 7e-4},
    },
    "impala": {
        "max_env_step": 500_000,
        "env": {"num": 16, "normalize": True},
        "collect": {"n_sample": 256, "max_policy_lag": 2},
        "learn": {**_ONE_STEP_A_ROLLOUT, "learning_rate": 1e-3, "entropy_weight": 0.01},
    },
    "dqn": {
        "model": {"hidden": [256, 256], "activation": "relu"},
        "collect": {"n_sample": 32},
        "learn": {"updates": 8, "learning_rate": 5e-4, "max_grad_norm": 10.0},
    },
    "sac": _Q_CRITICS,
    "td3": _Q_CRITICS,
}

CONTINUOUS, VECTORS, IMAGES = "continuous actions", "small observations", "large images"
BY_KIND: dict[str, dict[str, dict[str, Any]]] = {
    CONTINUOUS: {algo: {"env": {"normalize": True}} for algo in ("ppo", "a2c")},
    VECTORS: {"dqn": {"learn": {"learning_rate": {"start": 1e-3, "end": 0.0}, "target_update": 250}}},
    IMAGES: {
        "ppo": {"model": {"shared": True}, "learn": {"batch_size": 256, "epochs": 4, "entropy_weight": 0.01}},
        "a2c": {"model": {"shared": True}, "learn": {"entropy_weight": 0.01}},
        "impala": {"model": {"shared": True}, "learn": {"learning_rate": 5e-4}},
        "dqn": {"learn": {"batch_size": 32, "learning_rate": 1e-4}},
        **{
            algo: {"model": {"shared": True}, "learn": {"batch_size": 64, "updates": 2}, "replay": {"size": 100_000}}
            for algo in ("sac", "td3")
        },
    },
}
"""For an env without a preset. The envs are built by then, so they set nothing that those depend on."""
