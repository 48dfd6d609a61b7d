"""Joins consecutive steps of each env into n-step transitions, across the ends of rollouts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ding_like.data.batches import as_numpy
from ding_like.values.tree import Tree, map_leaves

RESTARTED = "restarted"
"""The name of a rollout's leaf that is true at the first step if the env was restarted since the previous rollout."""


class NStep:
    """Builds n-step transitions. It keeps each env's last `n - 1` steps until the steps that follow them arrive."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._waiting: Tree = {}
        self._is_resumed = False

    def add(self, rollout: Tree) -> Iterator[Tree]:
        """Take a rollout of `[T, N, ...]` tensors, and yield the transitions that it completes, in the same form."""
        for complete in self._add(map_leaves(as_numpy, rollout)):
            yield map_leaves(torch.from_numpy, complete)

    def _add(self, rollout: Tree) -> Iterator[Tree]:
        steps, waiting = {"valid": np.ones(rollout["reward"].shape, bool), **rollout}, self._waiting
        steps["valid"], restarted = steps["valid"].astype(bool, copy=False), steps.pop(RESTARTED, None)
        if waiting and waiting["reward"].shape[1] != steps["reward"].shape[1]:  # a resume with another env.num
            yield transitions(waiting, len(waiting["reward"]), self._n)
        elif waiting:
            if restarted is None and self._is_resumed:  # the collector does not say, but its observations do
                restarted = differ(waiting["next_obs"], steps["obs"])[None]
            if restarted is not None:
                waiting["truncated"][-1] |= restarted[0]
            steps = _joined(waiting, steps)
        ready = max(len(steps["reward"]) - (self._n - 1), 0)
        self._waiting, self._is_resumed = map_leaves(lambda leaf: leaf[ready:].copy(), steps), False
        if ready:
            yield transitions(steps, ready, self._n)

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": map_leaves(np.copy, self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting, self._is_resumed = map_leaves(np.copy, state["waiting"]), True


def differ(earlier: Any, later: Any) -> Any:
    """For each env, whether the last of the `earlier` values differs from the first of the `later`."""
    if isinstance(later, dict):
        return np.any([differ(earlier[name], leaf) for name, leaf in later.items()], 0)
    return (earlier[-1] != later[0]).reshape(later.shape[1], -1).any(1)


def _joined(earlier: Any, later: Any) -> Any:
    if isinstance(later, dict):
        return {name: _joined(earlier[name], leaf) for name, leaf in later.items()}
    return np.concatenate([earlier, later])


def transitions(steps: Tree, count: int, n: int) -> Tree:
    """Build a transition from each of the first `count` steps, over `n` steps or to the end of the episode or data.

    `reward` is replaced by `nstep_reward [count, N, n]` and `nstep_length`. The rewards are not summed here, so that
    clipping and normalising apply to each. The `next_` leaves, `terminated` and `truncated` come from the last step,
    and all other leaves from the first.
    """
    reward, envs = steps["reward"], np.arange(steps["reward"].shape[1])
    goes_on = ~(steps["terminated"] | steps["truncated"])
    goes_on[:-1] &= steps["valid"][1:]
    goes_on[-1] = False
    first = np.arange(count)[:, None]
    last, rewards = first.repeat(len(envs), 1), np.zeros((count, len(envs), n), np.float32)
    rewards[..., 0] = reward[:count]
    for ahead in range(1, n):
        last += (moves := goes_on[last, envs])
        rewards[..., ahead] = np.where(moves, reward[last, envs], 0)

    def cut(name: str) -> Any:
        is_late = name.startswith("next_") or name in ("terminated", "truncated")
        return map_leaves(lambda leaf: leaf[last, envs] if is_late else leaf[:count], steps[name])

    joined = {"nstep_reward": rewards, "nstep_length": (last - first + 1).astype(np.float32)}
    return {name: cut(name) for name in steps if name != "reward"} | joined
