"""The spaces that ding_like trains on, and the three forms of an observation.

An env and a model see it *nested*, in dicts and tuples. A rollout holds it *stored*, in dicts with string keys, which
is all that a treetensor tree takes. In between it is a list with an array for each leaf.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from ding_like.errors import ConfigError
from ding_like.values.tree import Tree

MASK = "action_mask"
MAX_DEPTH = 16
_LEAVES = (Box, Discrete, MultiDiscrete, MultiBinary)
_KINDS = "Box, Discrete, MultiDiscrete or MultiBinary"

MaskSource = Literal["obs", "info", "method"] | None


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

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

    def __post_init__(self) -> None:
        if not self.leaves:
            raise ConfigError(f"the observation space {self.observation} holds nothing")
        if not isinstance(self.action, _LEAVES):
            raise ConfigError(
                f"the action space {self.action} is not supported: no algorithm acts in any but a {_KINDS}. "
                "A gymnasium.ActionWrapper can present it as one of these."
            )

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(_leaves(self.observation, ()))

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each component of a discrete action has. For a Box it is empty."""
        return tuple(choices_of(self.action))

    @cached_property
    def mask_starts(self) -> NDArray[np.intp]:
        """Where each of those components begins in a mask."""
        return np.cumsum([0, *self.choices[:-1]])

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
        return [reduce(getitem, map(str, leaf.path), stored) for leaf in self.leaves]

    def nested(self, values: Sequence[Any]) -> Any:
        return _nest(self.observation, iter(values))

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy for these spaces can act in `other`. The bounds of observations may differ."""
        ours, theirs = (
            [(leaf.path, leaf.space.shape, leaf.dtype, choices_of(leaf.space)) for leaf in spaces.leaves]
            for spaces in (self, other)
        )
        return ours == theirs and bool(self.action == other.action)

    def __str__(self) -> str:
        return f"observations {self.observation} and actions {self.action}"


def choices_of(space: Any) -> list[int]:
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiBinary):
        return [2] * int(np.prod(space.shape))
    return space.nvec.ravel().tolist() if isinstance(space, MultiDiscrete) else []


def first_values(space: Any) -> NDArray[np.int64]:
    """The lowest value of each component of a discrete space."""
    return np.broadcast_to(getattr(space, "start", 0), space.shape).astype(np.int64).ravel()


def _leaves(space: Any, path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, _LEAVES):
        yield Leaf(path, space)
        return
    name = Leaf(path, space).name
    if not isinstance(space, Dict | Tuple):
        raise ConfigError(
            f"the space of the {name}, {space!r:.80}, is not supported: it must be a {_KINDS}, or a Dict or Tuple of "
            "them. gymnasium.wrappers.FlattenObservation turns a Text or OneOf into a Box, and FilterObservation "
            "leaves a key out."
        )
    if len(path) == MAX_DEPTH:
        raise ConfigError(f"the observation space is nested more than {MAX_DEPTH} levels deep")
    parts = dict(space.spaces) if isinstance(space, Dict) else dict(enumerate(space.spaces))
    if len(set(map(str, parts))) < len(parts):
        raise ConfigError(f"two of the keys of the {name}, {list(parts)}, are the same as text. Rename one.")
    for key, part in parts.items():
        yield from _leaves(part, (*path, key))


def _nest(space: Any, values: Iterator[Any]) -> Any:
    if isinstance(space, _LEAVES):
        return next(values)
    if isinstance(space, Dict):
        return {key: _nest(part, values) for key, part in space.spaces.items()}
    return tuple([_nest(part, values) for part in space.spaces])
