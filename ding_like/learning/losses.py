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
