"""Keys and parts of presets that several stock algorithms share.

The presets start from the settings of RL Baselines3 Zoo and CleanRL.
"""

from typing import Annotated, Any

from pydantic import Field

from ding_like.config import Key, NonNegative, Scheduled, Share

ATARI = r"ALE/\w+-v5|\w+NoFrameskip-v4"
MUJOCO = r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer|Walker2d)-v[45]"
ATARI_ON_POLICY = {
    "max_env_step": 10_000_000,
    "model": {"hidden": [], "shared": True},
    "eval": {"every": 250_000, "episodes": 5},
}
MUJOCO_FROM_REPLAY = {"max_env_step": 1_000_000, "replay": {"warmup": 10_000}, "eval": {"every": 25_000}}

ACTOR_CRITIC_KEYS = {
    "learn.normalize_advantage": Key(True),
    "learn.entropy_weight": Key(0.0, NonNegative),
    "learn.value_weight": Key(0.5, NonNegative),
}
TARGET_KEYS = {"learn.tau": Key(1.0, Annotated[Share, Field(gt=0)])}
Q_CRITIC_KEYS = {**TARGET_KEYS, "learn.actor_learning_rate": Key(None, Scheduled | None)}
Q_CRITIC_DEFAULTS = {
    "env": {"num": 4},
    "model": {"hidden": [256, 256], "activation": "relu"},
    "collect": {"n_sample": 4},
    "learn": {"batch_size": 256, "updates": 4, "tau": 0.005, "max_grad_norm": None},
    "replay": {"size": 1_000_000},
    "eval": {"every": 5000},
    "checkpoint": {"every": 20_000},
}
Q_CRITIC_BY_SPACES = {
    "large images": {"model": {"shared": True}, "learn": {"batch_size": 64, "updates": 2}, "replay": {"size": 100_000}}
}


def falling(start: float) -> dict[str, float]:
    return {"start": start, "end": 0.0}


def without_input_scaling(presets: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """These presets were tuned for inputs as they come, or as `env.normalize` gives them."""
    return {ids: {**it, "model": {"scale_inputs": False, **it.get("model", {})}} for ids, it in presets.items()}
