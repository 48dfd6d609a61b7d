"""From DI-engine's checked keys to the native ones. Both are flat, with dotted names."""

from collections.abc import Mapping
from typing import Any

from ding_like.compat.envs import SCORE
from ding_like.compat.keys import KEYS
from ding_like.config.schema import NO_LIMIT
from ding_like.errors import ConfigError


def translated(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the native keys, except those that DI-engine counts in gradient steps, which `Experiment` converts."""
    algo, stop_value = given["policy.type"], given["env.stop_value"]
    native = {key.native: given[name] for name, key in KEYS[algo].items() if key.native} | {
        "max_env_step": NO_LIMIT,
        "env.score_key": SCORE,
        "eval.stop_value": stop_value if stop_value is not None and stop_value < NO_LIMIT else None,
        "learn.device": "auto" if given["policy.cuda"] else "cpu",
        "learn.max_grad_norm": None,
        "replay.warmup": 0,
    }
    learn = {name.removeprefix("policy.learn."): value for name, value in given.items()}
    if algo == "ppo":
        native["learn.max_grad_norm"] = learn["grad_clip_value"] if learn["grad_clip_type"] else None
        # Both keep the critic's targets near a size of 1.
        native["env.normalize"] = "reward" if learn["value_norm"] else "auto"
    elif algo == "sac":
        rate = learn["learning_rate_alpha"] if learn["auto_alpha"] else 0.0
        native["learn.temperature_learning_rate"] = None if rate == learn["learning_rate_policy"] else rate
    elif algo == "td3":
        if learn["noise_range.min"] != -learn["noise_range.max"]:
            raise ConfigError("policy.learn.noise_range must be symmetric: set its min to minus its max")
        native["learn.target_noise"] = learn["noise_sigma"] if learn["noise"] else 0.0
    return native
