"""`load_policy`: a trained policy, outside the trainer."""

import copy
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ding_like.config.seeds import generator
from ding_like.envs import contract
from ding_like.envs.actions import action_adapter
from ding_like.envs.agents import listed
from ding_like.envs.buffers import Buffers
from ding_like.envs.descriptions import spaces_from
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import UsageError, suggest
from ding_like.learning import Actor, Players, Policies
from ding_like.learning.agents.view import added_values
from ding_like.learning.export import write_onnx
from ding_like.learning.shards import Shard
from ding_like.learning.stored_policy import built_with, config_in
from ding_like.run.checkpoint import read_policy
from ding_like.system.import_by_name import find_callable
from ding_like.values.tree import Tree

Modules = nn.Module | Mapping[str, nn.Module] | None


def load_policy(
    run_dir: str | os.PathLike[str], which: str = "best", model: Modules = None, *, encoder: Modules = None
) -> "LoadedPolicy":
    """The run's `best` or `latest` policy, on the CPU. Pass `model` or `encoder` if the run trained one of your own.

    For a run with several policies, either may be a dict by the policy's name.
    """
    return LoadedPolicy(*read_policy(run_dir, which), model, encoder)


def load_named(run_dir: str, which: str, model: str | None, encoder: str | None) -> "LoadedPolicy":
    """Like `load_policy`, but with the model or the encoder named as `module:callable`."""
    built = {}
    for flag, name in {"model": model, "encoder": encoder}.items():
        if name is not None:
            if ":" not in name:
                raise UsageError(f"--{flag} takes MODULE:CALLABLE, such as my_models:Net, but got {name!r}")
            module, _, function = name.rpartition(":")
            built[flag] = find_callable(module, function, f"--{flag} {name}")()
    return load_policy(run_dir, which, **built)


class LoadedPolicy:
    """Acts as the run's evaluator did, in one env."""

    def __init__(self, saved: Tree, which: str, model: Modules, encoder: Modules) -> None:
        self.config: Any = config_in(saved)
        self.spaces = spaces = spaces_from(saved["spaces"])
        self.which, self.env_step = which, saved["env_step"] or 0
        self._step = self.env_step if self.config.max_train_iter is None else saved["train_iter"]
        self._own_env, self._eval_task = saved["own_env"], {"attributes": {}, "calls": [], **saved.get("eval_task", {})}
        self._rng, given = generator(self.config.seed, "sampling"), {"model": model, "encoder": encoder}
        self._agents: dict[str | None, _OneAgent] = {}
        if spaces.agents is None:
            self._actor: Actor | Players = built_with(_parts_for(None, saved, given), self.config, spaces).eval_mode
        else:
            stored = saved["policies"]
            build = {name: partial(built_with, _parts_for(name, it, given, len(stored))) for name, it in stored.items()}
            with torch.random.fork_rng(devices=[]):
                self._actor = Policies(self.config, spaces, build).eval_mode
        self._actor.load_saved(saved)

    def reset(self) -> None:
        """Call this when an episode begins, so that a recurrent policy forgets the previous one."""
        for agent in self._agents.values():
            agent.reset()

    def act(self, obs: Any, action_mask: Any = None, *, sample: bool | None = None, agent: Any = None) -> Any:
        """The env's action for one raw observation. `action_mask` is for an env that gives it apart from that.

        With `sample` it is drawn as in training, and else it is the greedy one. The default is the run's `eval.sample`.
        An env with several agents needs the name of the `agent`.
        """
        name = None if agent is None else str(agent)
        if name not in self._agents:
            self._agents[name] = self._one_agent(name)
        return self._agents[name].act(obs, action_mask, self._rng if self._samples(sample) else None)

    def export(self, path: str | os.PathLike[str], *, sample: bool | None = None, policy: str | None = None) -> None:
        """Write the policy as ONNX. `sample` is as in `act`. A run that trained several needs the `policy`'s name."""
        if len(actors := self._actors(policy)) > 1:
            raise UsageError(f"the run trained several policies. Name one of {listed(list(actors))} as policy=.")
        write_onnx(next(iter(actors.values())), Path(path), self._samples(sample))

    def _for_one_episode(self, rng: np.random.Generator) -> "LoadedPolicy":
        """This policy with a memory and a generator of its own."""
        own = copy.copy(self)
        own._rng, own._agents = rng, {}
        return own

    def _actors(self, policy: str | None) -> dict[str, Actor]:
        """The named policy's actor, or those of all that were trained."""
        if isinstance(self._actor, Actor):
            if policy is not None:
                raise UsageError("the run has one agent, so its policy has no name")
            return {"": self._actor}
        if policy is not None and policy not in (actors := self._actor.actors):
            raise UsageError(f"the run has no policy {policy!r}, but {listed(list(actors))}.{suggest(policy, actors)}")
        return {name: self._actor.actors[name] for name in ([policy] if policy else self._actor.policy.trained)}

    def _one_agent(self, name: str | None) -> "_OneAgent":
        if isinstance(self._actor, Actor):
            if name is not None:
                raise UsageError("the run's env has one agent, so act() takes no agent=")
            return _OneAgent(self._actor, self.spaces, [])
        agents, players = self._actor.policy.agents, self._actor.policy.players
        if name is None:
            raise UsageError(f"the run's env has several agents. Name one, as in act(obs, agent={agents.names[0]!r}).")
        if (actor := self._actor.actors.get(players[agents.names[agents.index(name)]])) is None:
            raise UsageError(f"the run has no policy for the agent {name!r}, which {players[name]!r} played")
        return _OneAgent(actor, agents.spaces[name], list(added_values(actor.policy.spaces, [name]).values()))

    def _samples(self, asked: bool | None) -> bool:
        return bool(self.config.eval.sample if asked is None else asked)


def _parts_for(name: str | None, saved: Tree, given: dict[str, Modules], policies: int = 1) -> dict[str, nn.Module]:
    """The modules for one policy. One module for a run with several policies serves each that had the script's own."""
    own, parts = saved["own_module"], dict[str, nn.Module]()
    for kind, module in given.items():
        if isinstance(module, Mapping):
            module = module.get(name or "")
        elif policies > 1:
            module = copy.deepcopy(module) if kind == own else None
        parts |= {} if module is None else {kind: module}
    if own and not parts:
        whose = f" for the policy {name!r}" if name else ""
        raise UsageError(
            f"the run trained a module of your own{whose}, and a checkpoint holds no code. Pass a new one as {own}=, "
            f"or give ditask --{own} MODULE:CALLABLE."
        )
    return parts


class _OneAgent:
    def __init__(self, actor: Actor, spaces: Spaces, added: list[Any]) -> None:
        """`spaces` are the agent's own, and `added` the further leaves of its policy's observation."""
        self._actor, self._spaces, self._added = actor, spaces, added
        self._arrays, self._adapt = Buffers(spaces, 1).now, action_adapter(spaces.action)
        self._shards = [Shard(slice(None), generator(actor.policy.cfg.seed, "evaluating"))]
        self.reset()

    def reset(self) -> None:
        self._memory = self._actor.blank_memory(1)

    def act(self, obs: Any, mask: Any, rng: np.random.Generator | None) -> Any:
        inputs = self._read(obs, mask) | self._memory
        noise = None if rng is None else self._actor.policy.noise(rng, 1)
        action = self._actor.choose(self._actor.forward(inputs, self._shards), noise)
        if self._memory:
            self._memory["first"].fill(False)
        return self._adapt(action)[0]

    def _read(self, obs: Any, mask: Any) -> Tree:
        spaces, arrays = self._spaces, self._arrays
        if mask is None and spaces.mask in ("info", "method"):
            source = f"info[{MASK!r}]" if spaces.mask == "info" else "env.action_masks()"
            raise UsageError(f"this policy was trained under a mask. Pass it, as in act(obs, {source}).")
        if mask is not None and not spaces.mask:
            raise UsageError("this policy was trained without a mask, so it takes none")
        try:
            contract.write_observation(arrays, 0, spaces, obs)
            for array, leaf in zip(arrays, spaces.leaves, strict=False):
                if found := contract.find_illegal(array, leaf.space):
                    raise contract.Breach(f"its {leaf.name} holds {array[found[0]]}, which {found[1]}")
            if spaces.mask:
                contract.write_mask(
                    arrays[-1][0], contract.find_mask(spaces, obs, {}) if mask is None else mask, spaces
                )
                if not np.logical_or.reduceat(arrays[-1][0], spaces.mask_starts).all():
                    raise contract.Breach("its mask allows no action")
        except contract.Breach as breach:
            raise UsageError(f"act() takes one observation as the env gives it, but {breach}") from None
        stored = self._actor.policy.spaces.stored([*arrays[: len(spaces.leaves)], *self._added])
        return {"obs": stored, **({MASK: arrays[-1]} if spaces.mask else {})}
