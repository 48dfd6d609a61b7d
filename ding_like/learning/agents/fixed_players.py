"""The players that do not learn: random, a user's function, and a model."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np

from ding_like.config.inheriting import split_run_name
from ding_like.envs.actions import policy_action
from ding_like.envs.agents import Agents
from ding_like.envs.descriptions import spaces_from
from ding_like.envs.global_generators import OwnGenerators
from ding_like.envs.reachable import can_reach_global_generators
from ding_like.envs.spaces import AGENT_INDEX, MASK, Spaces
from ding_like.errors import ConfigError, RunError, UsageError
from ding_like.learning.actor import Actor
from ding_like.learning.agents.assignment import is_function, is_run
from ding_like.learning.agents.view import View, added_leaves, spaces_for
from ding_like.learning.stored_policy import actor_in
from ding_like.model.layers import Array
from ding_like.run.checkpoint import read_policy
from ding_like.system.import_by_name import find_callable
from ding_like.values.packing import Snapshot
from ding_like.values.tree import Tree, map_leaves

_OFFERED = ("action_mask", "agent", "rng")
_FOR_ACTING = ("config", "spaces", "model", "normalizer")


class Turn(NamedTuple):
    """One agent has to act in some of a node's envs."""

    joint: Tree
    envs: Array
    agent: int
    state: Tree
    """What the node keeps for each of its envs from step to step."""
    rng: Callable[[int], np.random.Generator]
    """Gives the generator for one of `envs`. It depends only on that env's index, episode and step."""


class Player(Protocol):
    def act(self, turn: Turn) -> Any:
        """A flat action for each of the turn's envs."""


def memory_in(state: Tree, label: str, actor: Actor) -> Tree:
    """A recurrent model's state for every agent, as `[N, agents, ...]` arrays that are kept in `state`."""
    if f"{label}/0" not in state:
        shape = state["is_new"].shape
        for key, leaf in actor.blank_memory(1)["state"].items():
            state[f"{label}/{key}"] = np.broadcast_to(leaf, (*shape, *leaf.shape[1:])).copy()
    return {key.rpartition("/")[2]: leaf for key, leaf in state.items() if key.rpartition("/")[0] == label}


class RandomPlayer:
    def __init__(self, agents: Agents, name: str) -> None:
        self._view = View(agents, [name], agents.spaces[name])

    def act(self, turn: Turn) -> Any:
        spaces, masks = self._view.spaces, self._view.seen(turn.joint).get(MASK)
        actions = []
        for env in turn.envs:
            scores = turn.rng(env).random(sum(spaces.choices) + spaces.continuous)
            legal = np.where(True if masks is None else masks[env, 0], scores[: sum(spaces.choices)], -1)
            choices = [legal[start:][:n].argmax() for start, n in zip(spaces.mask_starts, spaces.choices, strict=False)]
            actions.append([*choices, *2 * scores[len(legal) :] - 1])
        return actions


class FunctionPlayer:
    def __init__(self, agents: Agents, name: str, function: str) -> None:
        self._view, self._agent = View(agents, [name], agents.spaces[name]), name
        self._what = f"the player {function!r} of the agent {name!r}"
        module, _, attribute = function.rpartition(":")
        self._function = find_callable(module, attribute, self._what)
        signature = inspect.signature(self._function)
        self._wanted = [key for key in _OFFERED if key in list(signature.parameters)[1:]]
        try:
            signature.bind(None, **dict.fromkeys(self._wanted))
        except TypeError as error:
            raise ConfigError(
                f"{self._what} takes the observation, and any of {', '.join(_OFFERED)}: {error}"
            ) from None
        self._generators = OwnGenerators(1) if can_reach_global_generators(self._function) else None

    def act(self, turn: Turn) -> Any:
        spaces, seen = self._view.spaces, self._view.seen(turn.joint)
        actions = []
        for env in turn.envs:
            obs = spaces.nested([leaf[env, 0].copy() for leaf in spaces.listed(seen["obs"])])
            mask, rng = seen[MASK][env, 0] if MASK in seen else None, turn.rng(env)
            offered = {"action_mask": None if mask is None else mask.copy(), "agent": self._agent, "rng": rng}
            with ExitStack() as stack:
                if self._generators:  # or what it draws would depend on which envs share its process
                    stack.enter_context(self._generators).seed(0, int(rng.integers(2**32)))
                action = self._function(obs, **{key: offered[key] for key in self._wanted})
            actions.append(self._flat(action, mask))
        return actions

    def _flat(self, action: Any, mask: Array | None) -> Array:
        spaces = self._view.spaces
        try:
            flat = policy_action(spaces.action, action)
        except ValueError as error:
            raise RunError(f"{self._what} chose {action!r:.80}, which {error}") from None
        if mask is not None and not mask[spaces.mask_starts + flat[: len(spaces.choices)].astype(int)].all():
            raise RunError(f"{self._what} chose {action!r:.80}, which the {MASK} forbids")
        return flat


class ModelPlayer:
    def __init__(self, agents: Agents, name: str, actor: Actor, label: str, samples: bool) -> None:
        """Players with the same `label` have the same kind of memory."""
        self._view = View(agents, [name], actor.policy.spaces)
        self._actor, self._label, self._samples = actor, label, samples

    def act(self, turn: Turn) -> Any:
        actor, place = self._actor, (turn.envs, turn.agent)
        inputs = map_leaves(lambda leaf: leaf[turn.envs, 0], self._view.seen(turn.joint))
        memory = memory_in(turn.state, self._label, actor) if actor.policy.memory else {}
        if memory:
            inputs |= {"state": map_leaves(lambda leaf: leaf[place], memory), "first": turn.state["is_new"][place]}
        out = actor.forward(inputs)
        for key, leaf in memory.items():
            leaf[place] = inputs["state"][key]
        noise = [actor.policy.noise(turn.rng(env), 1) for env in turn.envs] if self._samples else None
        return actor.choose(out, None if noise is None else np.concatenate(noise))


def snapshot_of_run(name: str) -> Snapshot:
    """Another run's policies, so that they reach every node, and stay the same whatever becomes of that run."""
    try:
        saved = read_policy(*split_run_name(name))[0]
    except UsageError as error:
        raise ConfigError(f"the player {name!r} is neither random nor module:function, and as a run, {error}") from None
    policies = saved.get("policies", {"": saved})
    if own := next(filter(None, (it["own_module"] for it in policies.values())), None):
        raise ConfigError(
            f"the run {name} has a script's own {own}, and a checkpoint holds no code. Name a function that plays "
            f"with load_policy({name!r}, {own}=...) instead."
        )
    return Snapshot(0, [{key: it[key] for key in _FOR_ACTING if key in it} for it in policies.values()])


def fixed_player(agents: Agents, name: str, player: str, runs: dict[str, Snapshot], samples: bool) -> Player:
    """The player that the config names for an agent. A run's policy samples if `samples`, or if that run did."""
    if not is_run(player):
        return FunctionPlayer(agents, name, player) if is_function(player) else RandomPlayer(agents, name)
    stored = [(it, spaces_from(it["spaces"])) for it in runs[player].data]
    found = [pair for pair in stored if name in pair[1].members] or stored
    found = [pair for pair in found if _can_play(pair[1], agents, name)]
    if len(found) != 1:
        has = "; ".join(f"{', '.join(it.members) or 'one agent'} with {it}" for _, it in stored)
        raise ConfigError(
            f"the run {player} has no one policy for the agent {name!r}, with {agents.spaces[name]}. It has {has}."
        )
    actor = actor_in(found[0][0], {})
    return ModelPlayer(agents, name, actor, f"run {player}, {name}", samples or actor.policy.cfg.eval.sample)


def _can_play(theirs: Spaces, agents: Agents, name: str) -> bool:
    added = {leaf.path[0]: leaf for leaf in added_leaves(theirs)}
    ours = spaces_for(agents, [name], added)
    own_leaves = [
        [(it.path, it.space.shape, it.dtype) for it in spaces.leaves[: len(spaces.leaves) - len(added)]]
        for spaces in (ours, theirs)
    ]
    is_known = name in theirs.members or AGENT_INDEX not in added
    fits = own_leaves[0] == own_leaves[1] and ours.action == theirs.action
    return bool(is_known and fits and bool(ours.mask) == bool(theirs.mask))
