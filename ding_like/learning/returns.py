"""Return estimates, as pure functions.

`next_value` is always the value of the step's own next observation, the true final one at an episode's end. So a
termination drops the bootstrap, and a time limit keeps it but ends the sum.
"""

from typing import Any

import torch
from torch import Tensor

from ding_like.values.tree import Tree


def by_step(steps: Tree, envs: int) -> dict[str, Any]:
    """Return the arguments of `gae` and `vtrace` from a flat rollout, each as `[T, N]`."""
    return {name: steps[name].view(-1, envs) for name in ("reward", "value", "next_value", "terminated", "truncated")}


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """The one-step target. `next_value` has the shape of the other two, and may have further dimensions after it."""
    assert reward.shape == terminated.shape == next_value.shape[: reward.dim()]
    reward, terminated = aligned_with(next_value, reward), aligned_with(next_value, terminated)
    return torch.where(terminated, reward, torch.add(reward, next_value, alpha=discount))


def nstep_target(rewards: Tensor, length: Tensor, next_value: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """Return the n-step target.

    `rewards [B, n]` has `length [B]` rewards per row, and then zeros. `next_value` and `terminated` belong to each
    row's last step.
    """
    assert rewards.shape[:-1] == length.shape
    later = aligned_with(next_value, discount**length) * next_value
    return td_target(discounted_sum(rewards, discount), later, terminated, 1.0)


def discounted_sum(rewards: Tensor, discount: float) -> Tensor:
    """Return the discounted sum `[B]` of rewards `[B, n]`."""
    powers = discount ** torch.arange(rewards.shape[-1], dtype=rewards.dtype, device=rewards.device)
    return (rewards * powers).sum(-1)


def aligned_with(wider: Any, x: Any) -> Any:
    """The array or tensor `x`, with as many further dimensions of size 1 as it needs to broadcast over `wider`."""
    return x[(..., *[None] * more)] if (more := wider.ndim - x.ndim) else x


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates. Everything is `[T, N]`."""
    assert value.dim() == 2
    assert value.shape == reward.shape == truncated.shape
    error = td_target(reward, next_value, terminated, discount) - value
    return _summed(error, (~(terminated | truncated)).to(error.dtype) * (discount * gae_lambda))


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    ratio: Tensor,
    discount: float,
    gae_lambda: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The advantages and the value targets of Espeholt et al. (2018). Everything is `[T, N]`.

    `ratio` is an action's probability under the learner's policy over that under the acting one. At 1 this is GAE.
    """
    assert value.dim() == 2
    assert value.shape == reward.shape == truncated.shape == ratio.shape
    error, rho = td_target(reward, next_value, terminated, discount) - value, ratio.clamp(max=rho_clip)
    carry = (~(terminated | truncated)).to(error.dtype) * (discount * gae_lambda)
    correction = _summed(rho * error, carry * ratio.clamp(max=trace_clip))
    error[:-1] += carry[:-1] * correction[1:]
    return rho * error, value + correction


def _summed(total: Tensor, carry: Tensor) -> Tensor:
    """`total[t] += carry[t] * total[t + 1]`, from the end and in place. Each pass doubles the steps that are summed."""
    span = 1
    while span < len(total):
        total[:-span] += carry[:-span] * total[span:]
        carry[:-span] = carry[:-span] * carry[span:]
        span *= 2
    return total
