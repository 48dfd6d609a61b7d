"""Turns the joint steps of a rollout into each policy's transitions.

A transition opens when an agent acts, and closes when the agent acts again or ends, which may be in a later rollout.
Each agent of each env has a column, with the transitions that have closed at its top. The rows below are not `valid`.
A policy that trains as a team has a column for each env instead, with its agents in one more dimension.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ding_like.data.replay.nstep import RESTARTED
from ding_like.envs.agents import ACTS, REWARD, TERMINATED, TRUNCATED
from ding_like.learning.agents.view import View
from ding_like.learning.algorithm import Algorithm
from ding_like.model.layers import Array
from ding_like.values.tree import Tree, map_leaves


class Transitions:
    """One policy's, on one node."""

    def __init__(self, name: str, policy: Algorithm, view: View) -> None:
        self._name, self._view = name, view
        self._as_team, self._marks_restarts = policy.trains_as_team, policy.off_policy
        self.open: Tree = {}
        """For each env, whether its agents have an open transition, and what these began with."""

    def of(self, steps: Tree, restarted: Array) -> Tree:
        """`steps` is a rollout of joint `[T, N, ...]` arrays, before which the envs in `restarted` have been cut."""
        count, envs = steps["valid"].shape
        opens, begun = self._beginnings(steps)
        closes, ended = self._endings(steps)
        before = self.open or {"is_open": np.zeros_like(opens[0]), "begun": map_leaves(lambda it: it[0], begun)}
        begun = _pairwise(lambda first, rest: np.concatenate([first[None], rest]), before["begun"], begun)
        was_open = before["is_open"] & ~restarted[:, None]

        # Times count from 1 here, and 0 stands for the rollout before.
        times = np.arange(1, count + 1)[:, None, None]
        opened_at = np.maximum.accumulate(np.where(opens, times, np.where(was_open, 0, -1)))
        closed_at = np.maximum.accumulate(np.where(closes, times, -1))
        is_open = opened_at > np.concatenate([np.full_like(closed_at[:1], -1), closed_at[:-1]])
        order = np.argsort(~(closes & is_open), 0, kind="stable")
        env, slot = np.indices(opens.shape[1:])
        is_filled, opened_at = (closes & is_open)[order, env, slot], np.maximum(opened_at, 0)
        self.open = {
            "is_open": is_open[-1] & ~closes[-1],
            "begun": map_leaves(lambda leaf: leaf[opened_at[-1], env, slot], begun),
        }

        began = opened_at[order, env, slot]
        rows: Tree = map_leaves(lambda it: it[began, env, slot], begun) | map_leaves(
            lambda it: it[order, env, slot], ended
        )
        for name in ("valid", "terminated", "truncated"):
            rows[name] &= is_filled
        rows["reward"][~rows["valid"]] = 0
        # As for one agent, an episode that a failure has cut ends with its last whole transition.
        rows["truncated"][:-1] |= (is_filled & ~rows["valid"])[1:] & ~rows["terminated"][:-1]
        if self._marks_restarts:
            rows[RESTARTED] = np.zeros_like(is_filled)
            rows[RESTARTED][0] = restarted[:, None]
        return map_leaves(lambda leaf: leaf.reshape(count, envs * opens.shape[2], *leaf.shape[3:]), rows)

    def _beginnings(self, steps: Tree) -> tuple[Array, Tree]:
        opens = steps["learns"][:, :, self._view.agents]
        # In a game of turns one choice was made for each env, by whichever agent had the turn.
        chosen = map_leaves(lambda it: np.broadcast_to(it, (*opens.shape, *it.shape[3:])), steps["chosen"][self._name])
        begun = self._view.seen(steps["obs"]) | chosen
        if not self._as_team:
            return opens, begun
        begun |= {"first": begun["first"].all(2)} if "first" in begun else {}
        return opens.any(2, keepdims=True), map_leaves(lambda leaf: leaf[:, :, None], begun)

    def _endings(self, steps: Tree) -> tuple[Array, Tree]:
        joint, agents = steps["next_obs"], self._view.agents
        acts, terminated, truncated = (joint["status"][:, :, row, agents] for row in (ACTS, TERMINATED, TRUNCATED))
        reward = joint["rewards"][:, :, REWARD, agents]
        ended = {f"next_{key}": leaf for key, leaf in self._view.seen(joint, is_next=True).items()}
        if self._as_team:
            acts, terminated, truncated = (it.any(2, keepdims=True) for it in (acts, terminated, truncated))
            terminated, truncated = terminated & ~acts & ~truncated, truncated & ~acts
            reward, ended = reward.sum(2, keepdims=True), map_leaves(lambda leaf: leaf[:, :, None], ended)
        if "info" in steps:
            ended["info"] = map_leaves(lambda leaf: np.broadcast_to(leaf[..., None], acts.shape), steps["info"])
        is_whole = (acts | terminated | truncated) & steps["valid"][..., None]
        is_over = (steps["terminated"] | steps["truncated"])[..., None]
        terminated &= is_whole
        ended |= {"reward": reward, "terminated": terminated, "truncated": (truncated | is_over) & ~terminated}
        return is_whole | is_over, ended | {"valid": is_whole}


def _pairwise(fn: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    return {key: _pairwise(fn, one[key], it) for key, it in other.items()} if type(other) is dict else fn(one, other)
