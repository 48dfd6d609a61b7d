"""Each algorithm's defaults where they differ from the schema's, and settings known to work on particular envs."""

from typing import Any

ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "dqn": {
        "model": {"hidden": [256, 256], "activation": "relu"},
        "collect": {"n_sample": 32},
        "learn": {"updates": 8, "learning_rate": 5e-4, "max_grad_norm": 10.0},
    },
}

# They start from RL Baselines3 Zoo's tuned settings.
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "CartPole-v1"): {
        "max_env_step": 100_000,
        "collect": {"n_sample": 256},
        "learn": {
            "batch_size": 256,
            "epochs": 20,
            "discount": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": {"start": 1e-3, "end": 0.0},
            "clip_ratio": {"start": 0.2, "end": 0.0},
        },
        "eval": {"every": 2048, "stop_value": 475},
    },
    ("dqn", "CartPole-v1"): {
        "max_env_step": 50_000,
        "model": {"hidden": [128, 128]},
        "collect": {"n_sample": 128, "eps": {"end": 0.04, "fraction": 0.16}},
        "learn": {"updates": 64, "learning_rate": 1e-3, "target_update": 128},
        "eval": {"every": 1024, "stop_value": 475},
    },
}
