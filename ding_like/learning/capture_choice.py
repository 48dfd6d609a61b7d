"""Decides whether to capture a model, from the config and the model alone, so that all layouts compute the same."""

from typing import Any

import torch

from ding_like.capture import library
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.arithmetic import estimate_arithmetic

WORTH_RECORDING = 50
"""The fewest gradient steps for which capturing pays."""
_MOST_MULTIPLICATIONS, _MOST_WITH_TORCHS_CONVOLUTIONS = 10_000_000_000, 20_000_000
"""In a minibatch's forward pass. Above this a replay saves little time, and its memory stays in use."""


def why_never_captured(policy: Algorithm) -> str | None:
    """A reason that holds for acting too."""
    if (wanted := policy.cfg.learn.compile) != "auto":
        return None if wanted else "learn.compile is false"
    is_short = _planned_steps(policy.cfg, policy.off_policy) < WORTH_RECORDING
    return f"the run has under {WORTH_RECORDING} gradient steps" if is_short else None


def why_not_captured(policy: Algorithm, device: torch.device) -> str | None:
    """For the learner's passes."""
    if (reason := why_never_captured(policy)) or policy.cfg.learn.compile != "auto":
        return reason
    if device.type != "cpu":
        return "a CUDA graph needs learn.compile: true"
    multiplications, has_convolutions = estimate_arithmetic(policy)
    are_left_to_torch = has_convolutions and (policy.cfg.learn.precision == "bf16" or not library.load_if_built())
    is_large = multiplications > (_MOST_WITH_TORCHS_CONVOLUTIONS if are_left_to_torch else _MOST_MULTIPLICATIONS)
    return "the model is so large that a replay would save little" if is_large else None


def _planned_steps(cfg: Any, off_policy: bool) -> float:
    learn, rollout = cfg.learn, cfg.collect.n_sample
    if cfg.max_train_iter is not None:
        return float(cfg.max_train_iter)
    if off_policy:
        return float((cfg.max_env_step - cfg.replay.warmup) / rollout * learn.updates)
    return float(cfg.max_env_step / min(learn.batch_size or rollout, rollout) * learn.epochs)
