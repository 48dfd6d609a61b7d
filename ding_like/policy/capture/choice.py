"""What `learn.compile` decides. It goes by the config and the model alone, so every layout does the same arithmetic."""

from typing import TYPE_CHECKING, Any

import torch

from ding_like.model.networks import is_stock, is_worth_capturing
from ding_like.policy.capture.captured import Plan
from ding_like.policy.capture.code_watch import runs_only_our_code

if TYPE_CHECKING:
    from ding_like.policy.base import Policy

WORTH_RECORDING = 50
"""Gradient steps. A recording costs about what ten replays save."""


def plan_capture(policy: "Policy", device: torch.device) -> Plan:
    stock_algorithm = type(policy).__module__.startswith("ding_like.policy.") and runs_only_our_code(policy)
    owners = [] if stock_algorithm and is_stock(policy.model) else [policy.model, policy]
    if policy.cfg.learn.compile != "auto":
        return Plan(policy.cfg.learn.compile, owners)
    # A replay skips Python, and nothing can see all that a user's Python depends on.
    is_known = stock_algorithm and is_worth_capturing(policy.model)
    is_long = _planned_steps(policy.cfg, policy.off_policy) >= WORTH_RECORDING
    return Plan(is_known and is_long and device.type == "cpu", owners)


def _planned_steps(cfg: Any, off_policy: bool) -> float:
    learn, rollout = cfg.learn, cfg.collect.n_sample
    if off_policy:
        return float((cfg.max_env_step - cfg.replay.warmup) / rollout * learn.updates)
    return float(cfg.max_env_step / min(learn.batch_size or rollout, rollout) * learn.epochs)
