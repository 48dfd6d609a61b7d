"""Terms that several algorithms' losses share, as pure functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ding_like.values.tree import Tree

Measured = tuple[Tensor, dict[str, Tensor]]
"""A loss, and what to log with it."""


def advantages_in(batch: Tree, learn: Any) -> Tensor:
    """The batch's `adv`, normalised over the whole minibatch under `learn.normalize_advantage`."""
    adv: Tensor = batch["adv"]
    whole = batch.get("whole", batch)["adv"]  # with several learners, `batch` is a share of the minibatch
    if learn.normalize_advantage and len(whole) > 1:
        std, mean = torch.std_mean(whole)
        return (adv - mean) / (std + 1e-8)
    return adv


def actor_critic_loss(policy_loss: Tensor, value: Tensor, ret: Tensor, entropy: Tensor, learn: Any) -> Measured:
    """`value` and `ret` are `[B]`."""
    value_loss = F.mse_loss(value, ret)
    loss = torch.add(policy_loss, value_loss, alpha=learn.value_weight)
    if learn.entropy_weight:
        loss = loss - learn.entropy_weight * entropy
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def q_loss(
    distance: Callable[..., Tensor], qs: Sequence[Tensor], target: Tensor, importance: Tensor | None
) -> Measured:
    """The sum of each critic's mean `distance` from the target. All are `[B]`.

    With the `importance` of rows that were drawn by priority, it also gives their `td_error`.
    """
    assert all(q.shape == target.shape for q in qs)
    measured = {"q": qs[0].mean()}
    if importance is None:
        losses = [distance(q, target) for q in qs]
    else:
        losses = [(distance(q, target, reduction="none") * importance).mean() for q in qs]
        measured["td_error"] = (torch.stack(list(qs)).detach() - target).abs().mean(0)
    return sum(losses[1:], losses[0]), measured


def of_action(values: Tensor, action: Tensor) -> Tensor:
    """From `values [B, A, ...]`, those of each row's discrete `action [B]`."""
    index = action.view(-1, *[1] * (values.dim() - 1)).expand(-1, 1, *values.shape[2:])
    return values.gather(1, index).squeeze(1)


def mean_by_importance(errors: Tensor, batch: Tree) -> Measured:
    """The mean of the rows' losses `[B]`. Under `replay.prioritized` they are weighted, and set the priorities."""
    if "importance" not in batch:
        return errors.mean(), {}
    return (errors * batch["importance"]).mean(), {"td_error": errors.detach()}


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Each row's mean quantile Huber loss (Dabney et al., 2018), for `[B, critics, N]` against samples `[B, M]`."""
    count = quantiles.shape[-1]
    levels = ((torch.arange(count, device=quantiles.device) + 0.5) / count).repeat(quantiles.shape[1])[:, None]
    predicted = quantiles.flatten(1).T.contiguous()
    # The slope is known, so autograd need not keep and revisit every pair. Rows come last, which sums fastest.
    with torch.no_grad():
        gap = targets.T.contiguous()[:, None] - predicted
        near = gap.clamp(-1, 1)
        gap.add_(near, alpha=-0.5)
        pull = near.abs().mul_(levels - 0.5).add_(near, alpha=0.5)  # `near` times the level, or below 0 times 1 - level
        slope, value = -pull.sum(0), gap.mul_(pull).sum(0)
    return (value + slope * (predicted - predicted.detach())).mean(0) / targets.shape[1]


def projected(p: Tensor, returns: Tensor, lowest: float, highest: float) -> Tensor:
    """Share out the probabilities `p [B, N]` of `returns [B, N]` to the two nearest of N evenly spaced atoms."""
    last = p.shape[-1] - 1
    place = ((returns - lowest) * (last / (highest - lowest))).clamp(0, last)
    below = place.floor().clamp(max=last - 1)
    upper, index = p * (place - below), below.long()
    return torch.zeros_like(p).scatter_add(1, index, p - upper).scatter_add(1, index + 1, upper)
