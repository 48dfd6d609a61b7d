"""DI-engine's config keys: its default for each, and what becomes of it here."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from ding_like.compat.notices import LOADING, NO_VIDEO, RESUMING
from ding_like.config.schema import NO_LIMIT, Count, CountOrZero, NonNegative, Positive, Seconds, Share


class Key(NamedTuple):
    default: Any
    kind: Any
    native: str | None = None
    """The key that takes its value as it is. `translation.py` deals with the others."""


MANAGER = {
    "type": Key("base", Literal["base", "base_v2", "subprocess", "subprocess_v2", "async_subprocess"]),
    "max_retry": Key(None, CountOrZero | None, "env.max_retry"),
    "step_timeout": Key(None, Seconds | None, "env.step_timeout"),
    "reset_timeout": Key(None, Seconds | None, "env.reset_timeout"),
    "connect_timeout": Key(None, Seconds | None, "env.start_timeout"),
}
_COMMON = {
    "exp_name": Key("default_experiment", Annotated[str, Field(min_length=1)]),
    "seed": Key(0, CountOrZero, "seed"),
    "env.collector_env_num": Key(1, Count, "env.num"),
    "env.evaluator_env_num": Key(1, Count, "env.eval_num"),
    "env.n_evaluator_episode": Key(4, Count, "eval.episodes"),
    "env.stop_value": Key(NO_LIMIT, Annotated[float, Field(gt=-math.inf)] | None),
    **{f"env.manager.{name}": key._replace(native=None) for name, key in MANAGER.items()},
    "policy.type": Key(None, str),
    "policy.cuda": Key(False, bool),
    "policy.random_collect_size": Key(0, CountOrZero),
    "policy.learn.ignore_done": Key(False, bool),
    "policy.learn.learner.hook.save_ckpt_after_iter": Key(10_000, Count),
    "policy.learn.learner.hook.log_show_after_iter": Key(100, Count),
    "policy.eval.evaluator.eval_freq": Key(1000, Count),
}
_PPO = {
    "policy.action_space": Key("discrete", Literal["discrete", "continuous", "hybrid"]),
    "policy.recompute_adv": Key(True, bool, "learn.recompute_advantage"),
    "policy.learn.epoch_per_collect": Key(10, Count, "learn.epochs"),
    "policy.learn.batch_size": Key(64, Count, "learn.batch_size"),
    "policy.learn.learning_rate": Key(3e-4, NonNegative, "learn.learning_rate"),
    "policy.learn.lr_scheduler.epoch_num": Key(None, Count | None),
    "policy.learn.lr_scheduler.min_lr_lambda": Key(0.0, Share),
    "policy.learn.value_weight": Key(0.5, NonNegative, "learn.value_weight"),
    "policy.learn.entropy_weight": Key(0.0, NonNegative, "learn.entropy_weight"),
    "policy.learn.clip_ratio": Key(0.2, NonNegative, "learn.clip_ratio"),
    "policy.learn.adv_norm": Key(True, bool, "learn.normalize_advantage"),
    "policy.learn.value_norm": Key(True, bool),
    "policy.learn.grad_clip_type": Key("clip_norm", Literal["clip_norm"] | None),
    "policy.learn.grad_clip_value": Key(0.5, Positive),
    "policy.collect.n_sample": Key(None, Count, "collect.n_sample"),
    "policy.collect.discount_factor": Key(0.99, Share, "learn.discount"),
    "policy.collect.gae_lambda": Key(0.95, Share, "learn.gae_lambda"),
}


def _replay(size: int, updates: int, batch_size: int, n_sample: int) -> dict[str, Key]:
    return {
        "policy.priority": Key(False, bool, "replay.prioritized"),
        "policy.priority_IS_weight": Key(False, bool),
        "policy.learn.update_per_collect": Key(updates, Count, "learn.updates"),
        "policy.learn.batch_size": Key(batch_size, Count, "learn.batch_size"),
        "policy.collect.n_sample": Key(n_sample, Count, "collect.n_sample"),
        "policy.other.replay_buffer.replay_buffer_size": Key(size, Count, "replay.size"),
        "policy.other.replay_buffer.alpha": Key(0.6, Share, "replay.alpha"),
        "policy.other.replay_buffer.beta": Key(0.4, Share),
        "policy.other.replay_buffer.anneal_step": Key(100_000, CountOrZero),
    }


def _q_learning(discount: float, nstep: int, learning_rate: float) -> dict[str, Key]:
    return {
        "policy.discount_factor": Key(discount, Share, "learn.discount"),
        "policy.nstep": Key(nstep, Annotated[Count, Field(le=64)], "replay.nstep"),
        "policy.learn.learning_rate": Key(learning_rate, NonNegative, "learn.learning_rate"),
    }


def _eps(start: float, end: float, decay: int, is_used: bool = True) -> dict[str, Key]:
    return {
        "policy.other.eps.type": Key("exp", Literal["exp", "linear"]),
        "policy.other.eps.start": Key(start, Share, "collect.eps.start" if is_used else None),
        "policy.other.eps.end": Key(end, Share, "collect.eps.end" if is_used else None),
        "policy.other.eps.decay": Key(decay, Positive),
    }


def _without(keys: dict[str, Key], dropped: str) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if name != dropped}


_WITH_PRIORITIES = {
    "policy.priority": Key(True, bool, "replay.prioritized"),
    "policy.priority_IS_weight": Key(True, bool),
}
_DQN = {
    **_replay(size=10_000, updates=3, batch_size=64, n_sample=8),
    **_q_learning(discount=0.97, nstep=1, learning_rate=1e-3),
    **_eps(start=0.95, end=0.1, decay=10_000),
    "policy.learn.target_update_freq": Key(100, Count),
}
_RAINBOW = {
    **_replay(size=100_000, updates=1, batch_size=32, n_sample=8),
    **_WITH_PRIORITIES,
    **_q_learning(discount=0.99, nstep=3, learning_rate=1e-3),
    **_eps(start=0.05, end=0.05, decay=100_000, is_used=False),
    "policy.learn.target_update_freq": Key(100, Count),
}
_R2D2 = {
    **_replay(size=10_000, updates=1, batch_size=64, n_sample=32),
    **_WITH_PRIORITIES,
    **_q_learning(discount=0.997, nstep=5, learning_rate=1e-4),
    **_eps(start=0.95, end=0.05, decay=10_000),
    "policy.burnin_step": Key(20, Annotated[CountOrZero, Field(le=1000)], "replay.burn_in"),
    "policy.learn_unroll_len": Key(80, Count),
    "policy.collect.unroll_len": Key(None, Count | None),
    "policy.learn.target_update_theta": Key(0.001, Annotated[Share, Field(gt=0)]),
    "policy.learn.value_rescale": Key(True, bool),
}
_Q_CRITICS = {
    "policy.action_space": Key("continuous", Literal["continuous"]),
    "policy.learn.target_theta": Key(0.005, Annotated[Share, Field(gt=0)], "learn.tau"),
    "policy.learn.discount_factor": Key(0.99, Share, "learn.discount"),
}
_SAC = {
    **_replay(size=1_000_000, updates=1, batch_size=256, n_sample=1),
    **_Q_CRITICS,
    "policy.random_collect_size": Key(10_000, CountOrZero),
    "policy.learn.learning_rate_q": Key(3e-4, NonNegative, "learn.learning_rate"),
    "policy.learn.learning_rate_policy": Key(3e-4, NonNegative, "learn.actor_learning_rate"),
    "policy.learn.learning_rate_alpha": Key(3e-4, NonNegative),
    "policy.learn.alpha": Key(0.2, Positive, "learn.temperature"),
    "policy.learn.auto_alpha": Key(True, bool),
    "policy.learn.target_entropy": Key(None, float | None, "learn.target_entropy"),
}
_TD3 = {
    **_replay(size=100_000, updates=1, batch_size=256, n_sample=1),
    **_Q_CRITICS,
    "policy.random_collect_size": Key(25_000, CountOrZero),
    "policy.learn.learning_rate_critic": Key(1e-3, NonNegative, "learn.learning_rate"),
    "policy.learn.learning_rate_actor": Key(1e-3, NonNegative, "learn.actor_learning_rate"),
    "policy.learn.actor_update_freq": Key(2, Count, "learn.policy_delay"),
    "policy.learn.noise": Key(True, bool),
    "policy.learn.noise_sigma": Key(0.2, NonNegative),
    "policy.learn.noise_range.min": Key(-0.5, float),
    "policy.learn.noise_range.max": Key(0.5, NonNegative, "learn.target_noise_clip"),
    "policy.collect.noise_sigma": Key(0.1, NonNegative, "collect.noise"),
}
_OWN_KEYS = {
    "ppo": _PPO,
    "dqn": _DQN,
    "qrdqn": _without(_DQN, "policy.priority_IS_weight"),
    "rainbow": _RAINBOW,
    "r2d2": _R2D2,
    "sac": _SAC,
    "discrete_sac": _without(_SAC, "policy.action_space") | _eps(start=0.95, end=0.1, decay=10_000, is_used=False),
    "td3": _TD3,
}
KEYS = {algo: _COMMON | own for algo, own in _OWN_KEYS.items()}

ONLY: dict[str, tuple[Any, str]] = {
    "env.manager.auto_reset": (True, "Every env is reset at its episode's end."),
    "env.manager.episode_num": (math.inf, "End the run with termination_checker."),
    "policy.multi_gpu": (False, "Use `ditask --roles 'learner*2,evaluator,collector'`."),
    "policy.multi_agent": (False, "Present the agents' actions as one MultiDiscrete."),
    "policy.reward_batch_norm": (False, "Use `ditask --set env.normalize=reward`."),
    "policy.nstep_return": (False, "Use policy.collect.gae_lambda."),
    "policy.learn.resume_training": (False, RESUMING),
    "policy.learn.learner.hook.load_ckpt_before_run": ("", RESUMING),
    "policy.learn.reparameterization": (True, "SAC always samples so."),
    "policy.collect.unroll_len": (1, "For sequences, use the policy type r2d2, or the native model.rnn."),
    "policy.collect.n_episode": (None, "Use policy.collect.n_sample."),
    "policy.collect.collector.type": ("sample", "Use policy.collect.n_sample."),
    "policy.other.replay_buffer.max_use": (math.inf, "Lower replay_buffer_size instead."),
    "policy.other.replay_buffer.max_staleness": (math.inf, "Lower replay_buffer_size instead."),
}
"""The one value that each of these may have, and what to use for any other."""

_BUILT_IN = "the runtime decides that itself."
NO_EFFECT = {
    "env.replay_path": NO_VIDEO,
    r"env\.manager\.(shared_memory|context|copy_on_get|retry_\w+|reset_inplace|wait_num|step_wait_timeout)": _BUILT_IN,
    "policy.load_path": f"training starts afresh. {RESUMING} {LOADING}",
    r"policy\.(on_policy|bp_update_sync|traj_len_inf|transition_with_policy_data)": _BUILT_IN,
    r"policy\.learn\.(ppo_param_init|init_w)": "the stock networks have their own initialisation.",
    "policy.learn.log_space": "the temperature is always learned as its logarithm.",
    r"policy\.learn\.learner\.(dataloader\.\w+|log_policy|hook\.save_ckpt_after_run)": _BUILT_IN,
    "policy.learn.learner.train_iterations": "termination_checker(max_train_iter=) ends the run.",
    "policy.learn.kappa": "the Huber loss has the threshold 1, as in DI-engine.",
    r"policy\.collect\.(collector_)?env_num": "env.collector_env_num counts.",
    "policy.eval.env_num": "env.evaluator_env_num counts.",
    "policy.collect.traj_len_inf": _BUILT_IN,
    r"policy\.collect\.(collector_logit|collector\.(collect_print_freq|deepcopy_obs|transform_obs))": _BUILT_IN,
    r"policy\.eval\.evaluator\.(n_episode|stop_value)": "env.n_evaluator_episode and env.stop_value count.",
    r"policy\.eval\.evaluator\.render\.\w+": NO_VIDEO,
    r"policy\.other\.replay_buffer\.(type|deepcopy|enable_track_used_data|periodic_thruput_seconds)": _BUILT_IN,
}
"""The reason why a key has no effect, by key pattern."""

INSTEAD = {
    r"wandb_logger\..*": "Use a sink of the native online_logger.",
    r"(reward|world)_model\..*": "Write a middleware, with its settings under `user`.",
}
