"""Return estimates, as pure functions.

`next_value` is always the value of the step's own next observation, the true final one at an episode's end. So a
termination drops the bootstrap, and a time limit keeps it but ends the sum.
"""

import torch
from torch import Tensor


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """The one-step target. All three have one shape."""
    assert reward.shape == next_value.shape == terminated.shape
    return torch.where(terminated, reward, torch.add(reward, next_value, alpha=discount))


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
    total = td_target(reward, next_value, terminated, discount) - value
    carry = (~(terminated | truncated)).to(total.dtype) * (discount * gae_lambda)
    # adv[t] = delta[t] + carry[t] * adv[t + 1], in log2(T) passes: each doubles the steps that `total` has summed.
    span = 1
    while span < len(total):
        total[:-span] += carry[:-span] * total[span:]
        carry[:-span] = carry[:-span] * carry[span:]
        span *= 2
    return total
