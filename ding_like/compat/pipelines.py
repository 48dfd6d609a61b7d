"""The whole pipelines that a config file ends with."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

import ding_like.compat.middleware as middleware
from ding_like.compat.buffers import DequeBuffer
from ding_like.compat.config import compile_config, flagged_values, read_config
from ding_like.compat.envs import get_vec_env_setting
from ding_like.compat.managers import create_env_manager
from ding_like.compat.policies import POLICIES, experiment_of
from ding_like.compat.translation import sequence_steps
from ding_like.errors import ConfigError
from ding_like.framework import OnlineRLContext, task


def serial_pipeline(
    input_cfg: str | os.PathLike[str] | Sequence[Any],
    seed: int | None = None,
    env_setting: Sequence[Any] | None = None,
    model: nn.Module | None = None,
    max_train_iter: float | None = None,
    max_env_step: float | None = None,
    dynamic_seed: bool = True,
) -> Any:
    """Train from `(main_config, create_config)`, or from the file that sets them, and give the policy."""
    configs = read_config(input_cfg) if isinstance(input_cfg, str | os.PathLike) else input_cfg
    if not isinstance(configs, list | tuple) or len(configs) != 2:
        raise ConfigError("a serial pipeline takes (main_config, create_config), or the path of their file")
    cfg = compile_config(configs[0], env=env_setting and env_setting[0], seed=seed, create_cfg=configs[1])
    kind, *sections = env_setting or get_vec_env_setting(cfg.env)
    collector_env, evaluator_env = (
        create_env_manager(cfg.env.manager, [partial(kind, cfg=own) for own in section]) for section in sections
    )
    collector_env.seed(cfg.seed, dynamic_seed)
    policy = POLICIES[cfg.policy.type](cfg.policy, model)
    with task.start(ctx=OnlineRLContext()):
        if experiment_of(policy).needs_eps:
            task.use(middleware.eps_greedy_handler(cfg))
        task.use(middleware.StepCollector(cfg, policy, collector_env, cfg.policy.random_collect_size))
        if cfg.policy.type == "ppo":
            task.use(middleware.gae_estimator(cfg, policy))
            task.use(middleware.multistep_trainer(policy))
        else:
            buffer = DequeBuffer(_replay_steps(experiment_of(policy).given))
            task.use(middleware.data_pusher(cfg, buffer))
            task.use(middleware.OffPolicyLearner(cfg, policy, buffer))
        task.use(middleware.interaction_evaluator(cfg, policy, evaluator_env))
        task.use(middleware.CkptSaver(policy, cfg.exp_name))
        task.use(middleware.online_logger())
        task.use(middleware.termination_checker(max_env_step, max_train_iter))
        task.use(middleware.final_ctx_saver(cfg.exp_name))
        task.run()
    return policy


serial_pipeline_onpolicy = serial_pipeline


def _replay_steps(given: dict[str, Any]) -> int:
    """The buffer of DI-engine's serial pipeline counts R2D2's sequences. A size from a flag is in steps already."""
    size: int = given["policy.other.replay_buffer.replay_buffer_size"]
    counts_sequences = given["policy.type"] == "r2d2" and "replay.size" not in flagged_values()
    return size * sequence_steps(given) if counts_sequences else size
