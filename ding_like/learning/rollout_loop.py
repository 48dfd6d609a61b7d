"""The acting loop that the collector and the evaluator share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ding_like.config.seeds import generator
from ding_like.data.rollout import Rollout
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import Episode
from ding_like.learning.actor import Actor
from ding_like.learning.agents.players import Players
from ding_like.learning.agents.transitions import Transitions
from ding_like.learning.shards import Shard, shard_ranges, shards_for
from ding_like.model.layers import Array
from ding_like.system.env_programs import runs_env_code
from ding_like.values.tensors import to_tree
from ding_like.values.tree import Tree, map_leaves

Decide = Callable[[dict[str, Array], int], dict[str, Array]]
"""From the model's outputs and the step within the rollout: `action`, and whatever else to keep."""


class RolloutLoop:
    """Plays rollouts of `steps` steps on open envs, and carries a recurrent model's state from one to the next."""

    def __init__(self, actor: Actor | Players, envs: EnvBatch, steps: int) -> None:
        self._actor, self._envs, self._cfg = actor, envs, actor.policy.cfg
        self._shards = [Shard(slice(None), generator(self._cfg.seed, "evaluating"))]
        self._inputs = {**envs.seen, **actor.blank_memory(len(envs.indices))}
        self.rollout = Rollout(steps)
        self._players = players = actor if isinstance(actor, Players) else None
        self._before = self.rollout.recorder(envs.seen if players else self._inputs)
        self._after = self.rollout.recorder(envs.outcome)
        views = players.views if players else {}
        self._transitions = {name: Transitions(name, actor.policy.trained[name], view) for name, view in views.items()}  # type: ignore[union-attr]

    def reset(self, run: int = 0, cap: int | None = None) -> None:
        """Reset the envs as `EnvBatch.reset` does, and the model's state with them."""
        self._envs.reset(run, cap)
        self._begin(run)

    def state_dict(self) -> dict[str, Any]:
        memory: dict[str, Any] = {name: self._inputs[name] for name in ("state", "first") if name in self._inputs}
        opened = {"open": {name: it.open for name, it in self._transitions.items()}} if self._transitions else {}
        return {"first_env": self._envs.indices.start, "run": self._run, **map_leaves(np.copy, memory), **opened}

    def load_states(self, saved: Sequence[dict[str, Any]]) -> None:
        """Take this node's envs from the `state_dict()` of any number of nodes. Restore the envs first."""
        envs, inputs = self._envs, self._inputs
        self._begin(saved[0]["run"] if saved else envs.next_run - 1)
        for state in [it for it in saved if "first" in it and "first" in inputs]:
            for column, env in enumerate(range(state["first_env"], state["first_env"] + len(state["first"]))):
                if env in envs.indices and not envs.restarted[row := env - envs.indices.start]:
                    inputs["first"][row] = state["first"][column]
                    _copy_row(state["state"], column, inputs["state"], row, len(envs.indices))
                    for name, transitions in self._transitions.items():
                        _copy_row(state["open"][name], column, transitions.open, row, len(envs.indices))

    def trajectories(self, copy: bool = False) -> Any:
        """The tree for `ctx.trajectories`, once after each `play`. With several agents it has each policy's."""
        if not self._transitions:
            return self.rollout.tree(copy)
        each = {name: it.of(self.rollout.arrays, self._restarted) for name, it in self._transitions.items()}
        return to_tree(map_leaves(torch.from_numpy, each))

    def _begin(self, run: int) -> None:
        envs, self._run = self._envs, run
        if envs.name == "collector":
            self._shards = shards_for(envs.indices, shard_ranges(self._cfg, envs.spaces), self._cfg.seed, run)
            for shard in self._shards:
                shard.passes = envs.steps
        if self._players:
            self._players.begin(self._inputs, envs.indices, run)
        elif "first" in self._inputs:
            self._inputs["first"].fill(True)

    @runs_env_code
    def play(
        self, decide: Decide, is_enough: Callable[[list[Episode]], bool] | None = None, without: tuple[str, ...] = ()
    ) -> list[Episode]:
        """Fill the rollout, check it, and return the episodes that ended. `without` names outputs to leave out."""
        envs, rollout, inputs, forward = self._envs, self.rollout, self._inputs, self._actor.forward
        first, began, done = inputs.get("first"), envs.steps, 0
        episodes: list[Episode] = []
        if players := self._players:
            self._restarted = envs.restarted
        try:
            for step in range(rollout.steps):
                self._before(step)
                chosen = decide(forward(inputs, self._shards, without), step)
                rollout.put(step, chosen)
                if ended := envs.step(chosen["action"]):
                    episodes += players.scored(ended, inputs, envs.outcome) if players else ended
                self._after(step)
                done += 1
                if first is not None:
                    np.logical_or(envs.outcome["terminated"], envs.outcome["truncated"], out=first)
                if episodes and is_enough and is_enough(episodes):
                    break
        except Exception:
            envs.check(rollout.head(done), began)  # a bad observation may be what the model or an env failed on
            raise
        arrays = rollout.arrays if done == rollout.steps else rollout.head(done)
        envs.check(arrays, began)
        if np.count_nonzero(arrays["valid"]) < arrays["valid"].size:
            # An episode that a failure has cut ends with its last whole step, as at a time limit.
            arrays["truncated"][:-1] |= ~arrays["valid"][1:] & ~arrays["terminated"][:-1]
        return episodes

    def finish(self, envs: Iterable[int], decide: Decide) -> list[Episode]:
        """Play until each of these envs has ended an episode, and return the first of each."""
        ended: dict[int, Episode] = {}
        owing = set(envs)
        wanted = sorted(owing)
        while owing:
            for episode in self.play(decide, lambda episodes: owing.issubset(episode.env for episode in episodes)):
                ended.setdefault(episode.env, episode)
                owing.discard(episode.env)
        return [ended[env] for env in wanted]


def _copy_row(source: Tree, column: int, target: Tree, row: int, rows: int) -> None:
    """An array that `target` lacks is made, with the same values in all of its `rows`."""
    for name, leaf in source.items():
        if type(leaf) is dict:
            _copy_row(leaf, column, target.setdefault(name, {}), row, rows)
            continue
        if name not in target:
            target[name] = leaf[[column] * rows]
        target[name][row] = leaf[column]
