"""From DI-engine's checked keys to the native ones. Both are flat, with dotted names."""

from collections.abc import Mapping
from typing import Any

from ding_like.compat.envs import SCORE
from ding_like.compat.keys import KEYS
from ding_like.compat.notices import notice, notice_difference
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
    elif algo == "rainbow":
        native["env.scale_returns_to"] = None  # v_min and v_max bound the returns of the env's own rewards
    elif algo == "r2d2":
        native |= _in_steps(given)
    elif algo in ("sac", "discrete_sac"):
        rate = learn["learning_rate_alpha"] if learn["auto_alpha"] else 0.0
        native["learn.temperature_learning_rate"] = None if rate == learn["learning_rate_policy"] else rate
    elif algo == "td3":
        if learn["noise_range.min"] != -learn["noise_range.max"]:
            raise ConfigError("policy.learn.noise_range must be symmetric: set its min to minus its max")
        native["learn.target_noise"] = learn["noise_sigma"] if learn["noise"] else 0.0
    return native


def notice_differences(given: Mapping[str, Any]) -> None:
    """Name the settings that the native algorithm does not follow."""
    if (algo := given["policy.type"]) == "rainbow":
        notice("policy.other.eps", "Rainbow explores by the noise in its layers.")
    elif algo == "discrete_sac":
        notice("policy.other.eps", "SAC explores by sampling from its policy. To explore more, raise its alpha.")
    elif given.get("policy.action_space") == "hybrid":
        notice_difference("Hybrid PPO", "it clips the ratio of the whole action, not that of each part.")


def sequence_steps(given: Mapping[str, Any]) -> int:
    """The env steps in one of R2D2's samples, with its burn-in."""
    return int(given["policy.burnin_step"] + given["policy.learn_unroll_len"])


def _in_steps(given: Mapping[str, Any]) -> dict[str, int]:
    """Convert R2D2's counts of sequences to the native counts of steps."""
    if given["policy.learn.value_rescale"]:
        raise ConfigError(
            "policy.learn.value_rescale is True, which is DI-engine's default, but only False is supported. Set it "
            "False. If the returns are large, also use `ditask --set env.normalize=reward`."
        )
    steps, unroll_len = sequence_steps(given), given["policy.collect.unroll_len"]
    if unroll_len not in (None, steps):
        raise ConfigError(f"policy.collect.unroll_len is {unroll_len}, but burnin_step + learn_unroll_len is {steps}")
    # DI-engine's last `nstep` steps of a sequence only give targets.
    if (length := given["policy.learn_unroll_len"] - given["policy.nstep"]) < 1:
        raise ConfigError("policy.learn_unroll_len must be above policy.nstep, or no step would have a target")
    return {
        "learn.sequence_length": length,
        "learn.batch_size": given["policy.learn.batch_size"] * length,
        "collect.n_sample": given["policy.collect.n_sample"] * steps,
    }
