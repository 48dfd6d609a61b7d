"""The acting loop that the collector and the evaluator share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.data.rollout import Rollout
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import Episode
from ding_like.learning.actor import Actor
from ding_like.learning.shards import Shard, shard_ranges, shards_for
from ding_like.model.layers import Array
from ding_like.system.env_programs import runs_env_code
from ding_like.values.tree import map_leaves

Decide = Callable[[dict[str, Array], int], dict[str, Array]]
"""From the model's outputs and the step within the rollout: `action`, and whatever else to keep."""


class RolloutLoop:
    """Plays rollouts of `steps` steps on open envs, and carries a recurrent model's state from one to the next."""

    def __init__(self, actor: Actor, envs: EnvBatch, steps: int) -> None:
        self._actor, self._envs, self._cfg = actor, envs, actor.policy.cfg
        self._shards = [Shard(slice(None), generator(self._cfg.seed, "evaluating"))]
        self._inputs = {**envs.seen, **actor.blank_memory(len(envs.indices))}
        self.rollout = Rollout(steps)
        self._before, self._after = self.rollout.recorder(self._inputs), self.rollout.recorder(envs.outcome)

    def reset(self, run: int = 0, cap: int | None = None) -> None:
        """Reset the envs as `EnvBatch.reset` does, and the model's state with them."""
        self._envs.reset(run, cap)
        self._begin(run)

    def state_dict(self) -> dict[str, Any]:
        memory: dict[str, Any] = {name: self._inputs[name] for name in ("state", "first") if name in self._inputs}
        return {"first_env": self._envs.indices.start, "run": self._run, **map_leaves(np.copy, memory)}

    def load_states(self, saved: Sequence[dict[str, Any]]) -> None:
        """Take this node's envs from the `state_dict()` of any number of nodes. Restore the envs first."""
        envs, inputs = self._envs, self._inputs
        self._begin(saved[0]["run"] if saved else envs.next_run - 1)
        for state in saved if "first" in inputs else ():
            for column, env in enumerate(range(state["first_env"], state["first_env"] + len(state["first"]))):
                if env in envs.indices and not envs.restarted[row := env - envs.indices.start]:
                    inputs["first"][row] = state["first"][column]
                    for name, leaf in state["state"].items():
                        inputs["state"][name][row] = leaf[column]

    def _begin(self, run: int) -> None:
        envs, self._run = self._envs, run
        if envs.name == "collector":
            self._shards = shards_for(envs.indices, shard_ranges(self._cfg, envs.spaces), self._cfg.seed, run)
            for shard in self._shards:
                shard.passes = envs.steps
        if "first" in self._inputs:
            self._inputs["first"].fill(True)

    @runs_env_code
    def play(self, decide: Decide, is_enough: Callable[[list[Episode]], bool] | None = None) -> list[Episode]:
        """Fill the rollout, check it, and return the episodes that ended."""
        envs, rollout, inputs, forward = self._envs, self.rollout, self._inputs, self._actor.forward
        first, began, done = inputs.get("first"), envs.steps, 0
        episodes: list[Episode] = []
        try:
            for step in range(rollout.steps):
                self._before(step)
                chosen = decide(forward(inputs, self._shards), step)
                rollout.put(step, chosen)
                episodes += envs.step(chosen["action"])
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
