"""Runs one agent's model on minibatches whose rows each hold a whole team, as `[B, agents, ...]`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ding_like.envs.spaces import IS_PRESENT
from ding_like.values.tree import Tree


def by_agent(rows: Any) -> Any:
    """From `[B, agents, ...]` to `[B * agents, ...]`."""
    return tree_map(lambda leaf: leaf.flatten(0, 1), rows)


def by_team(out: Any, agents: int) -> Any:
    return tree_map(lambda leaf: leaf.unflatten(0, (-1, agents)), out)


def sequences_by_agent(sequence: Tree) -> Tree:
    """A sequence for each agent. Its memory starts afresh after a step from which it was absent."""

    def each(leaf: Tensor) -> Tensor:
        return leaf.transpose(1, 2).flatten(0, 1)

    obs, next_obs = tree_map(each, sequence["obs"]), tree_map(each, sequence["next_obs"])
    absent = torch.cat([obs[IS_PRESENT], next_obs[IS_PRESENT][:, :-1]], 1)[..., 0] == 0
    lead_in, agents = sequence["first"].shape[1], sequence["obs"][IS_PRESENT].shape[2]
    was_absent = torch.cat([torch.zeros_like(absent[:, :1]), absent], 1)
    return {
        "obs": obs,
        "next_obs": next_obs,
        "state": by_agent(sequence["state"]),
        "has_burn_in": sequence["has_burn_in"].repeat_interleave(agents),
        "first": sequence["first"].repeat_interleave(agents, 0) | was_absent[:, :lead_in],
        "next_first": was_absent[:, lead_in:],
    }
