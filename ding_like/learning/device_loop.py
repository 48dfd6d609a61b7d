"""Collects from an env of tensors on the learner's device, with the model that is being trained."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_like.capture.captured import Captured
from ding_like.config.seeds import generator
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import find_in
from ding_like.errors import RunError
from ding_like.learning.device import seeded
from ding_like.learning.learner import Learner
from ding_like.learning.modes import evaluating
from ding_like.learning.tensor_actions import tensor_adapter
from ding_like.model.layers import Array
from ding_like.system.env_programs import runs_env_code
from ding_like.values.tensors import as_array, shapes_of
from ding_like.values.tree import Tree, leaves, map_leaves

Decide = Callable[[dict[str, Array], int], dict[str, Array]]
_RECORDED_SCORE = "episode.r"


def why_on_host(cfg: Any, envs: EnvBatch) -> str | None:
    """Why an env of tensors is stepped through arrays, as any other vector env is."""
    keys = [f"env.{key} is set" for key in ("step_info_keys", "score_key") if cfg.env[key]]
    return "it has an action mask" if envs.spaces.mask else next(iter(keys), None)


class DeviceLoop:
    """Nothing is read back from the device within a rollout, if the algorithm has `explore_in_torch`."""

    def __init__(self, learner: Learner, envs: EnvBatch, steps: int, marks_restarts: bool) -> None:
        self._learner, self._policy, self._envs, self.steps = learner, learner.policy, envs, steps
        self._marks_restarts = marks_restarts
        self._info: dict[str, Tensor] = {}
        """The rollout's `[T, N]` numbers for the keys that any step has given, with NaN elsewhere."""
        takes_settings = self._policy.needs_eps or self._policy.warms_up_at_random
        self.explores_in_torch = _has_both_ways_to_explore(type(self._policy)) and not takes_settings
        self.captured = learner.acting = Captured(self._act, "Acting", learner.capture)
        self._adapt = tensor_adapter(envs.spaces.action, torch.device(envs.spaces.device or "cpu"))

    def reset(self, run: int) -> None:
        self._envs.reset(run)
        self._begin()

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._envs.next_run - 1}

    def load_states(self, saved: object) -> None:
        """A vector env begins new episodes after a resume."""
        self._begin()

    @runs_env_code
    def play(self, decide: Decide | None) -> Tree:
        """Return a rollout of `[T, N, ...]` tensors. `decide` explores in numpy, and None in torch."""
        envs, learner = self._envs, self._learner
        seed = generator(self._policy.cfg.seed, "acting", envs.next_run, envs.steps).integers(2**62)
        with torch.no_grad(), evaluating(learner.live_model()), seeded(int(seed), learner.device):
            while (rollout := self._fill(decide)) is None:  # the env failed, and was rebuilt
                self._begin()
        return rollout

    def measure(self, rollout: Tree) -> tuple[int, dict[str, float]]:
        """Check the rollout. Return its number of steps, and the count and the means of the episodes that ended."""
        floats = {name: it for name, it in leaves(rollout) if name.startswith(("obs", "next_obs", "reward"))}
        if not math.isfinite(sum(it.sum() for it in floats.values() if it.is_floating_point())):
            self._envs.check(map_leaves(as_array, rollout), self._envs.steps - self.steps)
        reward, valid = as_array(rollout["reward"]), as_array(rollout["valid"])
        ended, sums, lengths = as_array(rollout["terminated"] | rollout["truncated"]) & valid, [], []
        for step, rows in enumerate(ended):
            self._scores += reward[step]
            self._lengths += valid[step]
            sums.append(self._scores[rows])
            lengths.append(self._lengths[rows])
            self._scores[rows] = self._lengths[rows] = 0
        if not ended.any():
            return int(valid.sum()), {}
        self._envs.forget_failures()
        return int(valid.sum()), self._means(ended, np.concatenate(sums), np.concatenate(lengths))

    def _means(self, ended: Array, reward_sums: Array, lengths: Array) -> dict[str, float]:
        def at_the_ends(key: str) -> Array:
            return as_array(self._info[key])[ended] if key in self._info else np.full(len(lengths), math.nan)

        scores = np.where(np.isnan(recorded := at_the_ends(_RECORDED_SCORE)), reward_sums, recorded)
        means = {"episodes": len(lengths), "return": float(scores.mean()), "length": float(lengths.mean())}
        for key in self._envs.info_keys:
            if (missing := np.isnan(values := at_the_ends(key))).any():
                means[f"missing/{key}"] = int(missing.sum())
            if not missing.all():
                means[f"info/{key}"] = float(values[~missing].mean())
        return means

    def _begin(self) -> None:
        count = len(self._envs.indices)
        self._scores, self._lengths = np.zeros(count), np.zeros(count)
        self._memory: Tree | None = None

    def _fill(self, decide: Decide | None) -> Tree | None:
        envs, device, memory = self._envs, self._learner.device, self._policy.memory
        count, rollout, self._info = len(envs.indices), dict[str, Any](), {}
        if self._marks_restarts:
            rollout["restarted"] = torch.zeros(self.steps, count, dtype=torch.bool, device=device)
            rollout["restarted"][0] = self._memory is None
        if self._memory is None:
            first = torch.ones(count, dtype=torch.bool, device=device)
            self._memory = {"state": memory.initial(self._policy.model, count), "first": first} if memory else {}
        for step in range(self.steps):
            inputs = {"obs": self._stored(envs.obs_on_device()), **self._memory}
            chosen, state = self.captured(inputs)
            if decide is not None:
                chosen = map_leaves(partial(_as_tensor, device), decide(map_leaves(as_array, chosen), step))
            if (result := envs.step_on_device(self._adapt(chosen["action"]))) is None:
                return None
            outcome = {name: getattr(result, name).to(device) for name in ("terminated", "truncated", "valid")}
            outcome |= {"reward": result.reward.to(device, torch.float32), "next_obs": self._stored(result.next_obs)}
            _put(rollout, inputs | chosen | outcome, step, self.steps)
            self._note_info(result.info, step)
            if memory:
                self._memory = {"state": state, "first": outcome["terminated"] | outcome["truncated"]}
        return rollout

    def _act(self, inputs: Tree) -> tuple[Tree, Tree]:
        policy, obs = self._policy, self._learner.normalizer.observation(inputs["obs"])
        if policy.memory is None:
            out, state = policy.model(obs), dict[str, Any]()
        else:
            out, state = policy.memory.unroll(policy.model, obs, inputs["state"], inputs["first"][None])
        count = len(policy.spaces.listed(inputs["obs"])[0])  # one `log_std` may serve them all
        out = {name: out[name].expand(count, *shape) for name, shape in policy.outputs.items()}
        return policy.explore_in_torch(out) if self.explores_in_torch else out, state

    def _note_info(self, info: Any, step: int) -> None:
        info, device = {**info, **info.get("final_info", {})}, self._learner.device
        for key in (_RECORDED_SCORE, *self._envs.info_keys):
            if (value := find_in(info, key)) is not None:
                if key not in self._info:
                    self._info[key] = torch.full((self.steps, len(self._envs.indices)), math.nan, device=device)
                row = self._info[key][step].copy_(torch.as_tensor(value))
                if (is_given := info.get(f"_{key}", info.get(f"_{key.partition('.')[0]}"))) is not None:
                    row.masked_fill_(~torch.as_tensor(is_given, device=device), math.nan)

    def _stored(self, obs: Any) -> Any:
        spaces, count, found = self._envs.spaces, len(self._envs.indices), []
        for leaf in spaces.leaves:
            value, wanted = None, (count, *leaf.space.shape)
            with suppress(LookupError, TypeError):
                value = reduce(getitem, leaf.path, obs)
            if not isinstance(value, Tensor) or value.shape != wanted:
                raise RunError(
                    f"the collector's env, at its step {self._envs.steps}: its {leaf.name} must be a tensor of "
                    f"{[*wanted]}, but is {'missing' if value is None else shapes_of([value])}"
                )
            found.append(value.to(self._learner.device, getattr(torch, leaf.dtype.name)))
        return spaces.stored(found)


def _has_both_ways_to_explore(kind: type) -> bool:
    """False if a subclass has changed `explore` alone."""
    owner = next(it for it in kind.__mro__ if vars(it).keys() & {"explore", "explore_in_torch"})
    return "explore_in_torch" in vars(owner)


def _as_tensor(device: torch.device, array: Array) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=device)


def _put(rollout: Tree, values: Tree, step: int, steps: int) -> None:
    for name, value in values.items():
        if type(value) is dict:
            _put(rollout.setdefault(name, {}), value, step, steps)
            continue
        if not step:
            rollout[name] = value.new_empty(steps, *value.shape)
        rollout[name][step] = value
