"""Decides whether to capture the update, from the config and the model alone, so that all layouts compute the same."""

from typing import Any

import torch

from ding_like.capture.captured import Plan
from ding_like.capture.code_watch import runs_only_our_code
from ding_like.learning.algorithm import Algorithm
from ding_like.model.kinds import is_stock, is_worth_capturing

WORTH_RECORDING = 50
"""The fewest gradient steps for which capturing pays. A recording costs about what ten replays save."""


def plan_capture(policy: Algorithm, device: torch.device) -> Plan:
    stock_algorithm = type(policy).__module__.startswith("ding_like.policy.") and runs_only_our_code(policy)
    owners = [] if stock_algorithm and is_stock(policy.model) else [policy.model, policy]
    if policy.cfg.learn.compile != "auto":
        return Plan(policy.cfg.learn.compile, owners)
    # A replay skips Python, and no check can find everything that a user's Python code depends on.
    is_known = stock_algorithm and is_worth_capturing(policy.model)
    is_long = _planned_steps(policy.cfg, policy.off_policy) >= WORTH_RECORDING
    return Plan(is_known and is_long and device.type == "cpu", owners)


def _planned_steps(cfg: Any, off_policy: bool) -> float:
    learn, rollout = cfg.learn, cfg.collect.n_sample
    if cfg.max_train_iter is not None:
        return float(cfg.max_train_iter)
    if off_policy:
        return float((cfg.max_env_step - cfg.replay.warmup) / rollout * learn.updates)
    return float(cfg.max_env_step / min(learn.batch_size or rollout, rollout) * learn.epochs)
