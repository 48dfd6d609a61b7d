"""The spaces that ding_like trains on, and the three forms of an observation.

An env and a model see it *nested*, in dicts and tuples. A rollout holds it *stored*, in dicts with string keys, which
is all that a treetensor tree takes. In between it is a list with an array for each leaf.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from ding_like.errors import ConfigError
from ding_like.values.tree import Tree

if TYPE_CHECKING:
    from ding_like.envs.agents import Agents

MASK = "action_mask"
AGENT_INDEX, TEAM_STATE, IS_PRESENT = "agent_index", "team_state", "is_present"
"""The keys that a policy's observation may have beside its agent's own."""
MAX_DEPTH = 16
_LEAVES = (Box, Discrete, MultiDiscrete, MultiBinary)
_KINDS = "Box, Discrete, MultiDiscrete or MultiBinary"
_REMEDIES = {
    "observation": "gymnasium.wrappers.FlattenObservation turns a Text or OneOf into a Box, and FilterObservation "
    "leaves a key out.",
    "action": "A gymnasium.ActionWrapper can present it as one of these.",
}

MaskSource = Literal["obs", "info", "method"] | None


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any
    whole: str = "observation"

    @property
    def name(self) -> str:
        return self.whole + "".join(f"[{key!r}]" for key in self.path)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Floats are kept as float32, and integers as they are."""
        return np.dtype(np.float32 if self.space.dtype.kind == "f" else self.space.dtype)


@dataclass(frozen=True)
class Spaces:
    """An env's Gymnasium spaces. `observation` and `action` are public."""

    observation: Any
    action: Any
    mask: MaskSource = None
    """Where the env gives its action mask, if it has one."""
    normalized: tuple[str, ...] = ()
    """`obs` and `reward`, if the run normalises them in place of the env's wrappers."""
    step_info: tuple[str, ...] = ()
    """The keys of `info` whose numbers are kept for every step."""
    agents: "Agents | None" = None
    """If the env has several, `observation` and `action` join them all."""
    members: tuple[str, ...] = ()
    """In the spaces of one of several agents' policies: the agents that it plays."""
    device: str | None = field(default=None, compare=False)
    """Where an env of tensors has them. No checkpoint holds this."""

    def __post_init__(self) -> None:
        if not self.leaves:
            raise ConfigError(f"the observation space {self.observation} holds nothing")
        if not action_leaves(self.action):
            raise ConfigError(f"the action space {self.action} holds nothing")

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(_leaves(Leaf((), self.observation)))

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each discrete component of an action has."""
        return tuple(choices_of(self.action))

    @cached_property
    def continuous(self) -> int:
        """How many continuous components an action has."""
        return sum(math.prod(it.space.shape) for it in action_leaves(self.action) if isinstance(it.space, Box))

    @cached_property
    def mask_starts(self) -> NDArray[np.intp]:
        """Where each of those components begins in a mask."""
        return np.cumsum([0, *self.choices[:-1]])

    def is_mask(self, leaf: Leaf) -> bool:
        """Whether a leaf of the observation is the action mask, or a part of one that is nested as the action is."""
        depth = 1 if isinstance(self.action, Dict | Tuple) else None
        return self.mask == "obs" and leaf.path[:depth] == (MASK,)

    def is_for_training(self, leaf: Leaf) -> bool:
        """Whether a leaf of the observation is only for a critic or a mixer, since no agent sees it."""
        return bool(self.members) and leaf.path in ((TEAM_STATE,), (IS_PRESENT,))

    def empty_observations(self, *lead: int) -> Any:
        """Return placeholder observations in stored form: zeros, or the first class of a discrete space."""
        arrays = [np.zeros((*lead, *leaf.space.shape), leaf.dtype) for leaf in self.leaves]
        for array, leaf in zip(arrays, self.leaves, strict=True):
            array[...] = getattr(leaf.space, "start", 0)
        return self.stored(arrays)

    def stored(self, values: Sequence[Any]) -> Any:
        top: Tree = {}
        for leaf, value in zip(self.leaves, values, strict=False):
            *parents, last = ["", *map(str, leaf.path)]
            reduce(lambda node, key: node.setdefault(key, {}), parents, top)[last] = value
        return top[""]

    def listed(self, stored: Any) -> list[Any]:
        if not self.leaves[0].path:
            return [stored]
        return [reduce(getitem, map(str, leaf.path), stored) for leaf in self.leaves]

    def nested(self, values: Sequence[Any]) -> Any:
        return nest(self.observation, iter(values))

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy for these spaces can act in `other`. The bounds of observations may differ."""
        if self.agents or other.agents:
            return bool(self.agents and other.agents and self.agents.fits(other.agents))
        ours, theirs = (
            [(leaf.path, leaf.space.shape, leaf.dtype, choices_of(leaf.space)) for leaf in spaces.leaves]
            for spaces in (self, other)
        )
        return ours == theirs and bool(self.action == other.action)

    def __str__(self) -> str:
        return str(self.agents or "") or f"observations {self.observation} and actions {self.action}"


def action_leaves(space: Any) -> list[Leaf]:
    return list(_leaves(Leaf((), space, "action")))


def parts_of(space: Any) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, Dict) else dict(enumerate(space.spaces))


def choices_of(space: Any) -> list[int]:
    if isinstance(space, Dict | Tuple):
        return [count for part in parts_of(space).values() for count in choices_of(part)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiBinary):
        return [2] * int(np.prod(space.shape))
    return space.nvec.ravel().tolist() if isinstance(space, MultiDiscrete) else []


def first_values(space: Any) -> NDArray[np.int64]:
    """The lowest value of each component of a discrete space."""
    return np.broadcast_to(getattr(space, "start", 0), space.shape).astype(np.int64).ravel()


def _leaves(node: Leaf) -> Iterator[Leaf]:
    path, space, whole = node
    if isinstance(space, _LEAVES):
        yield node
        return
    if not isinstance(space, Dict | Tuple):
        raise ConfigError(
            f"the space of the {node.name}, {space!r:.80}, is not supported: it must be a {_KINDS}, or a Dict or Tuple "
            f"of them. {_REMEDIES[whole]}"
        )
    if len(path) == MAX_DEPTH:
        raise ConfigError(f"the {whole} space is nested more than {MAX_DEPTH} levels deep")
    parts = parts_of(space)
    if len(set(map(str, parts))) < len(parts):
        raise ConfigError(f"two of the keys of the {node.name}, {list(parts)}, are the same as text. Rename one.")
    for key, part in parts.items():
        yield from _leaves(Leaf((*path, key), part, whole))


def nest(space: Any, values: Iterator[Any]) -> Any:
    """Arrange a value for each leaf in the dicts and tuples of `space`."""
    if isinstance(space, _LEAVES):
        return next(values)
    if isinstance(space, Dict):
        return {key: nest(part, values) for key, part in space.spaces.items()}
    return tuple([nest(part, values) for part in space.spaces])
