"""Refuses settings that need more memory than there is, before any of it is taken.

Each estimate is a lower bound, so what is refused could not have run.
"""

import itertools
import math
from typing import Any

from gymnasium.spaces import Box

from ding_like.data.replay.frames import is_worth_sharing, stack_axis
from ding_like.envs.spaces import Spaces, choices_of
from ding_like.system.memory import require_memory

_ENV_BYTES = 12_000
"""An env object, with its generators."""
_PARAMETER_BYTES = 4 * 7
"""The weights, two actors' copies, a snapshot, the gradient and Adam's two moments."""
_MEASURED_BYTES = 16
"""What `ctx.train_output` holds of a gradient step."""
_LARGEST_DEFAULT_REPLAY = 10**6


def check_model(cfg: Any, spaces: Spaces) -> None:
    """Raise if the stock network would not fit in memory."""
    model = cfg.model
    flat = sum(sum(choices_of(leaf.space)) for leaf in spaces.leaves) + sum(
        leaf.space.shape[0] for leaf in spaces.leaves if isinstance(leaf.space, Box) and len(leaf.space.shape) == 1
    )
    trunk, actions = [max(flat, 1), *model.hidden], sum(spaces.choices) + spaces.continuous
    counts = {
        f"model.hidden {model.hidden}, over {trunk[0]:,} inputs and {actions:,} outputs,": _weights([*trunk, actions]),
        f"model.actor_hidden {model.actor_hidden}": _weights([trunk[-1], *model.actor_hidden]),
        f"model.critic_hidden {model.critic_hidden}": _weights([trunk[-1], *model.critic_hidden]),
        f"model.rnn_size {model.rnn_size:,}": 3 * model.rnn_size**2 * bool(model.rnn or model.encoder == "lstm"),
    }
    require_memory(sum(counts.values()) * _PARAMETER_BYTES, max(counts, key=counts.__getitem__))


def check_collecting(cfg: Any, spaces: Spaces, collectors: int) -> None:
    envs = cfg.env.num // collectors
    require_memory(envs * (_ENV_BYTES + _step_bytes(spaces)), f"env.num {cfg.env.num:,}")
    require_memory(
        cfg.collect.n_sample // collectors * _step_bytes(spaces), f"collect.n_sample {cfg.collect.n_sample:,}"
    )


def check_evaluating(cfg: Any, spaces: Spaces, envs: int) -> None:
    require_memory(envs * (_ENV_BYTES + _step_bytes(spaces)), f"env.eval_num {cfg.env.eval_num:,}")
    require_memory(cfg.eval.episodes * 200, f"eval.episodes {cfg.eval.episodes:,}")


def check_training(cfg: Any, spaces: Spaces, replays: list[int]) -> None:
    for size in replays:
        _check_replay(cfg, spaces, size)
    _check_rollout(cfg, spaces)
    if not replays:
        _check_epochs(cfg)


def check_data(spaces: Spaces, steps: int) -> None:
    require_memory(steps * _step_bytes(spaces, shares_frames=True), f"data of {steps:,} steps", "Use a part of it")


def _check_rollout(cfg: Any, spaces: Spaces) -> None:
    """Raise if the rollouts would not fit in the memory of the learner, which holds every collector's part."""
    rows, envs = cfg.collect.n_sample, cfg.env.num
    key = f"env.num {envs:,}" if rows == envs else f"collect.n_sample {rows:,}"
    require_memory((2 + cfg.collect.max_policy_lag) * rows * _step_bytes(spaces), key)


def _check_epochs(cfg: Any) -> None:
    steps = cfg.learn.epochs * -(-cfg.collect.n_sample // (cfg.learn.batch_size or cfg.collect.n_sample))
    require_memory(
        steps * _MEASURED_BYTES, f"learn.epochs {cfg.learn.epochs:,}, which makes {steps:,} steps an iteration,"
    )


def _check_replay(cfg: Any, spaces: Spaces, size: int) -> None:
    batch = cfg.learn.batch_size
    require_memory(batch * (_step_bytes(spaces) + 8 * sum(cfg.model.hidden)), f"learn.batch_size {batch:,}")
    # A default size may be far more than a short run fills.
    rows = size if size > _LARGEST_DEFAULT_REPLAY else min(size, cfg.max_env_step)
    priorities = 16 * size * cfg.replay.prioritized
    require_memory(rows * _step_bytes(spaces, shares_frames=True) + priorities, f"replay.size {size:,}")


def _weights(widths: list[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))


def _step_bytes(spaces: Spaces, shares_frames: bool = False) -> int:
    """A transition: both observations, the action, the reward and the flags."""
    total = 4 * (len(spaces.choices) + spaces.continuous) + 6
    for leaf in spaces.leaves:
        shape = leaf.space.shape
        size = math.prod(shape) * leaf.dtype.itemsize
        if shares_frames and is_worth_sharing("obs", shape, leaf.dtype):
            total += size // (1 if (axis := stack_axis(shape)) is None else shape[axis])
        else:
            total += 2 * size
    return total
