"""What one policy sees of the joint observation: its agents' own observations, and the keys that the run adds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from ding_like.envs.agents import ACTS, TRUNCATED, Agents
from ding_like.envs.spaces import AGENT_INDEX, IS_PRESENT, MASK, TEAM_STATE, Leaf, Spaces, choices_of, first_values
from ding_like.errors import ConfigError
from ding_like.model.layers import Array
from ding_like.values.tree import Tree

_ADDED = (AGENT_INDEX, TEAM_STATE, IS_PRESENT)


def spaces_for(agents: Agents, members: Sequence[str], added: Collection[str]) -> Spaces:
    """A policy's spaces. Its observation is its agents' own, or with `added` keys a Dict that holds that."""
    own = replace(agents.spaces[members[0]], members=tuple(members))
    parts = own.observation.spaces if isinstance(own.observation, Dict) else {"observation": own.observation}
    if taken := [key for key in _ADDED if key in parts]:
        raise ConfigError(f"the observation of the agent {members[0]!r} has the key {taken[0]!r}, which the run keeps")
    further: dict[str, Any] = {AGENT_INDEX: Discrete(len(members)), TEAM_STATE: _state_space(agents)}
    further[IS_PRESENT] = MultiBinary(1)
    pairs: Any = [*parts.items(), *((key, further[key]) for key in _ADDED if key in added)]
    return replace(own, observation=Dict(pairs)) if added else own


def added_leaves(spaces: Spaces) -> list[Leaf]:
    return [leaf for leaf in spaces.leaves if spaces.members and len(leaf.path) == 1 and leaf.path[0] in _ADDED]


def added_values(spaces: Spaces, names: Sequence[str]) -> dict[str, Array]:
    """The added leaves for these agents as `[agents, ...]`, with zeros for what only training needs."""
    values = {leaf.path[0]: np.zeros((len(names), *leaf.space.shape), leaf.dtype) for leaf in added_leaves(spaces)}
    if AGENT_INDEX in values:
        values[AGENT_INDEX][:] = [spaces.members.index(name) for name in names]
    return values


class View:
    """Takes a joint observation with any leading dimensions, and gives leaves with one more, for `names`."""

    def __init__(self, agents: Agents, names: Sequence[str], spaces: Spaces, for_training: bool = False) -> None:
        self.spaces, self._agents = spaces, agents
        self.agents = np.array([agents.index(name) for name in names])
        self.kind = agents.places[self.agents[0]][0]
        self.rows = _as_slice([agents.places[agent][1] for agent in self.agents])
        """Where they are in their kind's arrays."""
        self._added = added_values(spaces, names)
        self.needs_state = for_training and TEAM_STATE in self._added

    def seen(self, joint: Tree, is_next: bool = False) -> Tree:
        """`obs` and any mask. An agent that a time limit has just cut still counts as present if `is_next`."""
        status = joint["status"]
        lead = status.shape[:-2]
        own = [joint[key][(*[slice(None)] * len(lead), self.rows)] for key in self.kind.keys]
        mask = {MASK: own.pop()} if self.spaces.mask else {}
        for key, value in self._added.items():
            shape = (*lead, *value.shape)
            if key == IS_PRESENT:
                flags = status[..., ACTS, self.agents] | (status[..., TRUNCATED, self.agents] & is_next)
                value = flags[..., None].astype(np.int8)
            elif key == TEAM_STATE and self.needs_state:
                value = np.expand_dims(self._state(joint, lead), len(lead))
            own.append(np.broadcast_to(value, shape))
        return {"obs": self.spaces.stored(own), **mask}

    def _state(self, joint: Tree, lead: tuple[int, ...]) -> Array:
        if self._agents.state is not None:
            state: Array = joint["state"]
            return state
        parts = [
            _as_numbers(joint[key], leaf.space).reshape(*lead, -1) for key, leaf, _ in _joined_leaves(self._agents)
        ]
        return np.concatenate(parts, -1, dtype=np.float32)


def _joined_leaves(agents: Agents) -> list[tuple[str, Leaf, int]]:
    """What stands in for a missing `state()`: each key of an observation, its leaf, and how many agents have it."""
    each = [(kind, *pair) for kind in agents.kinds for pair in zip(kind.keys, kind.spaces.leaves, strict=False)]
    return [(key, leaf, len(kind.agents)) for kind, key, leaf in each if not kind.spaces.is_mask(leaf)]


def _state_space(agents: Agents) -> Box:
    def width(space: Any) -> int:
        return sum(choices_of(space)) if isinstance(space, Discrete | MultiDiscrete) else math.prod(space.shape)

    size = sum(width(leaf.space) * count for _, leaf, count in _joined_leaves(agents))
    return Box(-np.inf, np.inf, (size,)) if agents.state is None else agents.state


def _as_numbers(values: Array, space: Any) -> Array:
    if not isinstance(space, Discrete | MultiDiscrete):
        return values
    flat = values.reshape(-1, len(counts := choices_of(space))) - first_values(space)
    return np.concatenate([flat[:, place, None] == np.arange(count) for place, count in enumerate(counts)], -1)


def _as_slice(rows: list[int]) -> Any:
    return slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[-1] + 1)) else np.array(rows)
