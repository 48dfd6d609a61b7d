"""Divides the run's envs into shards, each of which has one forward pass of the model in every step.

A matrix product's bits depend on its shape. So the shards follow from the config and the spaces alone, and a collector
that has only some of a shard's envs pads the pass to the shard's size, with each env in its usual row.
"""

import math
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.envs.spaces import Spaces
from ding_like.framework.parallel.roles import Seat

_BYTES_A_PASS, _FEWEST_ROWS, _MOST_ROWS = 2**17, 8, 128
"""A small pass wastes little on padding, and a large one little on overhead, which matters less for a large input."""


class Shard:
    def __init__(self, rows: slice, rng: np.random.Generator | int, before: int = 0, after: int = 0) -> None:
        """`rows` are among this node's envs. `before` and `after` count the shard's envs that other nodes have."""
        self.rows, self.passes, self._seed = rows, 0, rng if isinstance(rng, int) else int(rng.integers(2**62))
        self._others = before, after
        self.padded_rows: Any = rows
        self.padding, self.unpadded = before + after, slice(before, -after or None)
        if before or after:  # with copies, since zeros may be no legal observation
            self.padded_rows = np.pad(np.arange(rows.start, rows.stop), (before, after), "edge")

    def widened(self, count: int, model: int) -> "Shard":
        """This step's pass of one of several models, which has `count` rows for each env."""
        rows = slice(*(end and end * count for end in (self.rows.start, self.rows.stop)))
        return Shard(rows, self._seed + self.passes + (model << 40), *(it * count for it in self._others))

    def next_seed(self) -> int:
        """The seed for the numbers that the model draws in its next pass."""
        self.passes += 1
        return self._seed + self.passes


def shard_ranges(cfg: Any, spaces: Spaces) -> list[range]:
    """The env indices of each of the run's shards."""
    size = sum(math.prod(leaf.space.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    count = cfg.env.shards or -(-cfg.env.num // min(max(_BYTES_A_PASS // max(size, 1), _FEWEST_ROWS), _MOST_ROWS))
    return [Seat(shard, count).share(cfg.env.num) for shard in range(count)]


def shards_for(envs: range, ranges: list[range], seed: int, run: int) -> list[Shard]:
    """The passes of a node that has `envs`."""
    shards = []
    for whole in ranges:
        if own := range(max(whole.start, envs.start), min(whole.stop, envs.stop)):
            rows = slice(own.start - envs.start, own.stop - envs.start)
            rng = generator(seed, "acting", whole.start, run)
            shards.append(Shard(rows, rng, own.start - whole.start, whole.stop - own.stop))
    return shards
