"""Keys and parts of presets that several stock algorithms share.

The presets start from the settings of RL Baselines3 Zoo and CleanRL.
"""

from typing import Annotated, Any

from pydantic import Field

from ding_like.config import Count, Key, NonNegative, Number, Scheduled, Share

ATARI = r"ALE/\w+-v5|\w+NoFrameskip-v4"
MUJOCO = r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer|Walker2d)-v[45]"
SPREAD, FORAGING = r"mpe2\.simple_spread_v\d:parallel_env", r"Foraging-.*"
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
DUELING_KEYS = {"model.dueling": Key(True)}
QUANTILE_KEYS = {"model.quantiles": Key(25, Annotated[Count, Field(le=1000)])}
ACTOR_RATE_KEYS = {"learn.actor_learning_rate": Key(None, Scheduled | None)}
DELAY_KEYS = {"learn.policy_delay": Key(2, Count)}
Q_CRITIC_DEFAULTS: dict[str, Any] = {
    "env": {"num": 4},
    "model": {"hidden": [256, 256], "activation": "relu"},
    "collect": {"n_sample": 4},
    "learn": {"batch_size": 256, "updates": 4, "tau": 0.005, "max_grad_norm": None},
    "replay": {"size": 1_000_000},
    "eval": {"every": 5000},
    "checkpoint": {"every": 20_000},
}
SEQUENCES_FROM_REPLAY = {"learn": {"batch_size": 256, "sequence_length": 16}}
Q_CRITIC_BY_SPACES: dict[str, Any] = {
    "large images": {"model": {"shared": True}, "learn": {"batch_size": 64, "updates": 2}, "replay": {"size": 100_000}},
    "memory": SEQUENCES_FROM_REPLAY,
}
SOFT_ACTOR_BY_SPACES = {**Q_CRITIC_BY_SPACES, "discrete actions": {"learn": {"temperature": 0.1}}}
ATARI_FROM_REPLAY: dict[str, Any] = {
    "max_env_step": 10_000_000,
    "env": {"clip_reward": 1.0},
    "model": {"hidden": []},
    "collect": {"n_sample": 8, "eps": {"end": 0.01}},
    "learn": {"batch_size": 32, "updates": 2, "learning_rate": 1e-4},
    "replay": {"warmup": 20_000},
    "eval": {"every": 250_000, "episodes": 5},
}
LOG_STD_KEYS = {"learn.min_log_std": Key(-2.5, Number)}
OFFLINE_DEFAULTS: dict[str, Any] = {
    "max_train_iter": 100_000,
    "model": {"hidden": [256, 256], "activation": "relu"},
    "learn": {"batch_size": 256, "updates": 100, "learning_rate": {"start": 1e-3, "end": 0.0}, "max_grad_norm": None},
    "eval": {"every": 5000},
    "checkpoint": {"every": 20_000},
}
OFFLINE_BY_SPACES: dict[str, Any] = {
    "large images": {"model": {"shared": True}, "learn": {"batch_size": 64}},
    # A recording has no states of the model, so a sequence's memory reaches only as far back as its burn-in.
    "memory": {"learn": {"batch_size": 512, "sequence_length": 32}, "replay": {"burn_in": 32}},
}


def falling(start: float) -> dict[str, float]:
    return {"start": start, "end": 0.0}


def without_input_scaling(presets: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """These presets were tuned for inputs as they come, or as `env.normalize` gives them."""
    return {ids: {**it, "model": {"scale_inputs": False, **it.get("model", {})}} for ids, it in presets.items()}
