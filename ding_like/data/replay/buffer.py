"""`ReplayBuffer`, the public interface of experience replay."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ding_like.data.batches import as_numpy
from ding_like.data.lazy_batch import as_tree
from ding_like.data.replay.order import Numbers, with_order
from ding_like.data.replay.ring import Ring, unpacked
from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tensors import to_dict
from ding_like.values.tree import Tree, leaves, map_leaves


class ReplayBuffer:
    """Holds the latest `size` transitions, and stores each distinct frame of their observations once.

    Memory is allocated at the first push, so only the node that learns pays for it.
    """

    keeps_order = False
    """Whether it holds single steps with their order, for a sampler that joins them. A `Timeline` sets this."""
    has_pusher = False
    """Whether a `data_pusher` fills it."""

    def __init__(self, size: int) -> None:
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"ReplayBuffer takes a number of transitions, such as cfg.replay.size, not {size!r:.80}")
        self.size = size
        self.before_overwriting: Callable[[int], None] | None = None
        self._ring: Ring | None = None
        self._first = 0
        self._shapes: list[tuple[str, tuple[int, ...]]] = []
        self._dtypes: list[np.dtype[Any]] = []
        self._checked: list[Any] = []

    def __len__(self) -> int:
        return len(self.held)

    @property
    def held(self) -> range:
        """The numbers of the stored transitions, counted from the first that was ever pushed."""
        return range(0) if self._ring is None else self._ring.held

    @property
    def row_bytes(self) -> int:
        return 0 if self._ring is None else self._ring.row_bytes

    def rows(self, start: int, stop: int) -> Tree:
        """Return a copy of the transitions from `start` to `stop` as arrays. The numbers are those of `held`."""
        return {} if self._ring is None else unpacked(self._ring.part(start, stop))

    @property
    def layout(self) -> Tree:
        """The stored leaves' names, nested as they are stored, with None for each."""
        return {} if self._ring is None else map_leaves(lambda _: None, self._ring.tree)

    def read(self, path: str | tuple[str, ...], numbers: Numbers) -> Any:
        """Return what the rows with these numbers hold under a name, or under a path of names."""
        return ring_of(self).read_leaf((path,) if isinstance(path, str) else path, numbers)

    def put_back(self, start: int, rows: Tree) -> None:
        """Restore transitions that `rows` returned. If they do not directly follow those held, they replace them."""
        if start != self.held.stop:
            self.restart_at(start)
        self._add(map_leaves(lambda array: array[:, None], to_dict(rows)))  # not `push`: a subclass has seen these rows

    def restart_at(self, number: int) -> None:
        """Drop all transitions. The next one gets this number."""
        self._ring, self._first = None, number

    def push(self, trajectories: Any) -> None:
        """Add a tree of `[T, N, ...]` tensors, earlier steps first. Rows whose `valid` is false are skipped."""
        steps = map_leaves(as_numpy, to_dict(trajectories))
        self._add(with_order(steps, self._ring) if self.keeps_order else steps)

    def sample(self, count: int, rng: np.random.Generator) -> Tree:
        """`count` transitions as a dict of tensors, drawn uniformly with replacement."""
        ring = ring_of(self)
        return as_tree(ring.storage.batch(ring.draw(count, rng)))

    def _add(self, tree: Tree) -> None:
        valid, named = tree.pop("valid", None), list(leaves(tree))
        ring = self._ring or self._allocate(tree)
        if (layout := [(name, values.shape, values.dtype) for name, values in named]) != self._checked:
            self._check(named)
            self._checked = layout
        steps, envs = layout[0][1][:2]
        if valid is not None and np.count_nonzero(valid) < steps * envs:
            columns = [values[valid.astype(bool, copy=False)] for _, values in named]
        else:
            columns = [it[0] if steps == 1 else it.reshape(steps * envs, *it.shape[2:]) for _, it in named]
        if (wait := self.before_overwriting) is not None:
            wait(ring.held.stop + len(columns[0]) - self.size)
        if len(columns[0]):
            ring.append(columns)

    def _check(self, named: list[tuple[str, Any]]) -> None:
        lead = named[0][1].shape[:2]
        if [(name, values.shape) for name, values in named] != [(name, lead + shape) for name, shape in self._shapes]:
            shapes = {name: values.shape for name, values in named}
            raise PipelineError(f"the replay holds steps of {dict(self._shapes)}, but got [T, N, ...] of {shapes}")
        for (name, values), held in zip(named, self._dtypes, strict=True):
            if values.dtype != held and held.kind != "f" and not np.can_cast(values.dtype, held):
                raise PipelineError(f"the replay holds {name} as {held}, as first pushed, but got {values.dtype}")

    def _allocate(self, tree: Tree) -> Ring:
        try:
            self._ring = Ring(self.size, tree, self._first)
        except (MemoryError, ValueError) as error:
            raise ConfigError(f"a replay of {self.size:,} steps is too large ({error}). Lower replay.size.") from None
        self._shapes = [(name, values.shape[2:]) for name, values in leaves(tree)]
        self._dtypes = [values.dtype for _, values in leaves(tree)]
        return self._ring


def ring_of(buffer: ReplayBuffer) -> Ring:
    if buffer._ring is None or not buffer._ring.held:
        raise PipelineError("the replay is empty, so there is nothing to sample")
    return buffer._ring
