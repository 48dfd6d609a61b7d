"""Decides whether to capture a model, from the config and the model alone, so that all layouts compute the same."""

from typing import Any

import torch

from ding_like.learning.algorithm import Algorithm
from ding_like.learning.arithmetic import estimate_arithmetic

WORTH_RECORDING = 50
"""The fewest gradient steps for which capturing pays."""
_MOST_MULTIPLICATIONS, _MOST_WITH_CONVOLUTIONS = 2_000_000_000, 20_000_000
"""In a minibatch's forward pass. Above this a replay saves little time, and its memory stays in use."""


def why_not_captured(policy: Algorithm, device: torch.device) -> str | None:
    if (wanted := policy.cfg.learn.compile) != "auto":
        return None if wanted else "learn.compile is false"
    if device.type != "cpu":
        return "a CUDA graph needs learn.compile: true"
    if _planned_steps(policy.cfg, policy.off_policy) < WORTH_RECORDING:
        return f"the run has under {WORTH_RECORDING} gradient steps"
    multiplications, has_convolutions = estimate_arithmetic(policy)
    is_large = multiplications > (_MOST_WITH_CONVOLUTIONS if has_convolutions else _MOST_MULTIPLICATIONS)
    return "the model is so large that a replay would save little" if is_large else None


def _planned_steps(cfg: Any, off_policy: bool) -> float:
    learn, rollout = cfg.learn, cfg.collect.n_sample
    if cfg.max_train_iter is not None:
        return float(cfg.max_train_iter)
    if off_policy:
        return float((cfg.max_env_step - cfg.replay.warmup) / rollout * learn.updates)
    return float(cfg.max_env_step / min(learn.batch_size or rollout, rollout) * learn.epochs)
