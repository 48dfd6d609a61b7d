"""The agents of an env, and the arrays in which all of them pass through a manager as one observation and one action.

    status      [4, agents]: who acts next, whose episode this step terminated or truncated, who has appeared so far
    rewards     [2, agents]: what each has earned since its last action, given once it acts again or ends; its return
    state       `env.state()`, if it is wanted
    K.L         [agents of kind K, ...]: leaf L of their observations. An agent that waits keeps its last one
    K.mask      their action masks

The action has each agent's flat action, kind by kind.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict

from ding_like.envs.actions import action_layout
from ding_like.envs.contract import find_illegal
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError, suggest
from ding_like.values.tree import Tree

ACTS, TERMINATED, TRUNCATED, APPEARED = range(4)
REWARD, RETURN = range(2)


class Kind(NamedTuple):
    """Agents whose observations and actions have the same form, and so share arrays."""

    spaces: Spaces
    agents: tuple[int, ...]
    keys: tuple[str, ...]
    """Those of the observation's leaves, and then the mask's if there is one."""
    columns: slice
    """Their part of the joint action."""

    def actions_in(self, joint: Any) -> Any:
        """A view of `[..., width]` joint actions as `[..., agents, one agent's width]`."""
        return joint[..., self.columns].reshape(*joint.shape[:-1], len(self.agents), -1)


@dataclass(frozen=True)
class Agents:
    """An env's agents. `spaces` has each one's, by name, in the order of the env's `possible_agents`."""

    spaces: dict[str, Spaces]
    takes_turns: bool = False
    state: Box | None = None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.spaces)

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        alike: list[tuple[Spaces, list[int]]] = []
        for agent, own in enumerate(self.spaces.values()):
            if not (known := [agents for spaces, agents in alike if spaces.fits(own) and spaces.mask == own.mask]):
                alike.append((own, []))
            (known[0] if known else alike[-1][1]).append(agent)
        kinds, start = [], 0
        for number, (spaces, agents) in enumerate(alike):
            keys = [f"{number}.{part}" for part in [*range(len(spaces.leaves)), *["mask"] * bool(spaces.mask)]]
            width = len(agents) * math.prod(action_layout(spaces.action)[0])
            kinds.append(Kind(spaces, tuple(agents), tuple(keys), slice(start, start := start + width)))
        return tuple(kinds)

    @cached_property
    def places(self) -> tuple[tuple[Kind, int], ...]:
        """Each agent's kind, and its row in that kind's arrays."""
        found = {agent: (kind, row) for kind in self.kinds for row, agent in enumerate(kind.agents)}
        return tuple(found[agent] for agent in range(len(self.names)))

    def index(self, name: object) -> int:
        if str(name) not in self.spaces:
            hint = suggest(str(name), self.names) or f" It has {listed(self.names)}."
            raise ConfigError(f"the env has no agent {name!r}.{hint}")
        return self.names.index(str(name))

    def blank(self) -> Tree:
        """The joint observation before any agent has appeared."""
        count = len(self.names)
        arrays = {"status": np.zeros((4, count), bool), "rewards": np.zeros((2, count), np.float32)}
        if self.state is not None:
            arrays["state"] = np.zeros(self.state.shape, self.state.dtype)
        for kind in self.kinds:
            own, rows = kind.spaces, len(kind.agents)
            parts = [*own.listed(own.empty_observations(rows)), np.ones((rows, sum(own.choices)), bool)]
            arrays |= zip(kind.keys, parts, strict=False)
        return arrays

    def joined(self) -> Spaces:
        """The spaces of the joint observation and action."""
        boxes: Any = [(key, _box_like(array)) for key, array in self.blank().items()]
        return Spaces(Dict(boxes), Box(-np.inf, np.inf, (self.kinds[-1].columns.stop,)), agents=self)

    def put_legal_actions(self, joint: Tree, action: Any) -> None:
        """Give each agent with a mask the first action that it allows. Both arguments are `[N, ...]`."""
        for kind in (it for it in self.kinds if it.spaces.mask):
            parts = np.split(joint[kind.keys[-1]], kind.spaces.mask_starts[1:], -1)
            kind.actions_in(action)[..., : len(parts)] = np.stack([part.argmax(-1) for part in parts], -1)

    def fits(self, other: "Agents") -> bool:
        pairs = zip(self.spaces.values(), other.spaces.values(), strict=True)
        return (self.names, self.takes_turns) == (other.names, other.takes_turns) and all(
            ours.fits(theirs) and bool(ours.mask) == bool(theirs.mask) for ours, theirs in pairs
        )

    def illegal_values(self, joint: Tree) -> Iterator[tuple[int, int, str]]:
        """The step, the env and the problem of the first illegal value in each leaf of `[T, N, ...]` observations."""
        if "state" in joint and (found := find_illegal(joint["state"], None)):
            yield found[0][0], found[0][1], f"its state() holds {joint['state'][found[0]]}, which {found[1]}"
        parts: list[Any] = [(range(len(self.names)), "reward", None, joint["rewards"][:, :, REWARD])]
        for kind in self.kinds:
            pairs = zip(kind.spaces.leaves, kind.keys, strict=False)
            parts += [(kind.agents, leaf.name, leaf.space, joint[key]) for leaf, key in pairs]
        for agents, name, space, values in parts:
            if found := find_illegal(values, space):
                (step, env, row, *_), problem = found
                agent = self.names[agents[row]]
                yield step, env, f"the {name} of its agent {agent!r} holds {values[found[0]]}, which {problem}"

    def __str__(self) -> str:
        each = [f"{listed([self.names[it] for it in kind.agents])} with {kind.spaces}" for kind in self.kinds]
        return f"agents that {'take turns' if self.takes_turns else 'act at once'}: {'; '.join(each)}"


def listed(names: Any) -> str:
    return ", ".join(map(repr, names[:8])) + f" and {len(names) - 8} more" * (len(names) > 8)


def _box_like(array: Any) -> Box:
    if array.dtype.kind in "iu":
        return Box(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max, array.shape, array.dtype)
    return Box(0, 1, array.shape, array.dtype) if array.dtype == bool else Box(-np.inf, np.inf, array.shape)
