"""`Sampler`: chooses rows of a replay, arranges them as minibatches, and brings those to the learner's device."""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.data.batches import as_float32_tensor, in_rounds, joined, slices, to_device
from ding_like.data.lazy_batch import Batch, Rows, as_tree
from ding_like.data.replay.buffer import ReplayBuffer, ring_of
from ding_like.data.replay.device_copy import DeviceCopy, DoesNotFit
from ding_like.data.replay.order import Numbers
from ding_like.data.replay.priorities import Priorities
from ding_like.data.replay.ring import Storage
from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tree import Tree, leaves, map_leaves, with_leaves

logger = logging.getLogger("ding_like")

_ROWS_A_TRANSFER, _FRAMES_A_TRANSFER = 8192, 512
_CPU = torch.device("cpu")
Measurements = dict[str, torch.Tensor]


class Stored(NamedTuple):
    """Stands for what these rows hold under a path of names. It is gathered on the device, if the replay is there."""

    path: tuple[str, ...]
    numbers: Numbers


class Sampler:
    """Draws uniformly, or by priority under `replay.prioritized`. A subclass overrides `draw`, `arrange` or both."""

    rows_per_draw = 1
    """How many rows of a minibatch `arrange` makes of each drawn number."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        self.cfg, self.buffer = cfg, buffer
        self._prioritized, self._on_device = cfg.replay.prioritized, cfg.replay.on_device
        self._device_copy: DeviceCopy | None = None
        self._arranges = type(self).arrange is not Sampler.arrange
        self._draws = draws = type(self).draw is not Sampler.draw
        if self._prioritized and (draws or self._has_own_sample()):
            own = "the sampler's own draw()" if draws else "the buffer's own sample()"
            raise PipelineError(f"replay.prioritized chooses the rows itself, so it cannot use {own}")
        if (draws or self._arranges) and self._has_own_sample():
            raise PipelineError(
                f"{type(self).__name__} chooses the rows itself, so it cannot use the buffer's own sample(). "
                "Override the sampler's draw() instead."
            )

    def draw(self, count: int, rng: np.random.Generator) -> Numbers:
        """`count` of the numbers in `buffer.held`."""
        return self._numbers_at(ring_of(self.buffer).draw(count, rng))

    def arrange(self, numbers: Numbers, rng: np.random.Generator) -> Tree:
        """The rows for these numbers, in their order, as a tree of arrays and `Stored`.

        If they are other rows than those drawn, the leaf `number` says whose priority each row's error sets.
        """
        return {name: Stored((name,), numbers) for name in self.buffer.layout}

    def rate(self, errors: NDArray[np.float32]) -> NDArray[np.float32]:
        """From the rows' errors `[draws, rows_per_draw]` to those that set their priorities."""
        return errors

    def batches(self, size: int, count: int, rng: np.random.Generator, device: torch.device) -> Iterator[Batch]:
        """`count` minibatches of `size` rows, without regard to priorities."""
        if self._has_own_sample():
            drawn = (self.buffer.sample(some * size, rng) for some in in_rounds(count, size, _ROWS_A_TRANSFER))
            return itertools.chain.from_iterable(slices(to_device(rows, device), size) for rows in drawn)
        draws, rounds, ring = self._draws_for(size), in_rounds(count, size), ring_of(self.buffer)
        if device == _CPU and len(rounds) == 1 and not (self._draws or self._arranges or ring.stacks):
            return iter([Rows(ring.table, ring.draw(draws, rng)) for _ in range(count)])  # a list needs fewer checks

        def gather(some: int) -> Iterator[Batch]:
            return self._gather(self._drawn(some * draws, rng).reshape(some, draws), rng, device, [])

        return gather(count) if len(rounds) == 1 else itertools.chain.from_iterable(map(gather, rounds))

    def train_by_priority(
        self,
        train: Callable[[Iterator[Batch]], Measurements],
        size: int,
        count: int,
        rng: np.random.Generator,
        device: torch.device,
        beta: float,
    ) -> Measurements:
        """Give `train` minibatches with the leaf `importance`. The `td_error` that it measures sets the priorities."""
        ring, rounds = ring_of(self.buffer), []
        for some in in_rounds(count, size):
            places, importance = self._priorities.draw(ring, self._draws_for(size), some, beta, rng)
            trained: list[Numbers] = []
            weights = _moved({"weights": importance.repeat(self.rows_per_draw, 1)}, device)["weights"]
            pairs = zip(self._gather(self._numbers_at(places), rng, device, trained), weights, strict=True)
            rounds.append(measured := train(as_tree(rows) | {"importance": own} for rows, own in pairs))
            if (errors := measured.pop("td_error", None)) is None or errors.shape != weights.shape:
                raise ConfigError(
                    "replay.prioritized needs each row's error, but the algorithm gives none. Have its loss weight the "
                    "rows by batch['importance'], and return `td_error` [B] with its scalars."
                )
            rated = self.rate(errors.numpy(force=True).reshape(-1, self.rows_per_draw))
            self._priorities.update(np.concatenate(trained) % ring.size, rated, self.cfg.replay.alpha)
        return joined(rounds)

    def peek(self, count: int, rng: np.random.Generator) -> Tree:
        """Rows for statistics. A subclass's `sample` may record what it gave, so it is asked only if it stores them."""
        if self._arranges:
            return as_tree(next(self.batches(count, 1, rng, _CPU)))
        return ReplayBuffer.sample(self.buffer, count, rng) if self.buffer.held else self.buffer.sample(count, rng)

    def state_dict(self) -> dict[str, Any]:
        return self._priorities.state_dict() if self._prioritized else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._prioritized and "priorities" in state:
            self._priorities.load_state_dict(state)

    @cached_property
    def _priorities(self) -> Priorities:
        """Allocated at the first use, so that only the node which learns pays for them."""
        return Priorities(self.buffer.size)

    def _has_own_sample(self) -> bool:
        return getattr(self.buffer.sample, "__func__", None) is not ReplayBuffer.sample

    def _drawn(self, count: int, rng: np.random.Generator) -> Numbers:
        numbers, held = np.asarray(self.draw(count, rng)), self.buffer.held
        if self._draws and not (numbers.shape == (count,) and held.start <= numbers.min() <= numbers.max() < held.stop):
            raise PipelineError(f"draw() must give {count} of the numbers in buffer.held, {held}, not {numbers!r:.80}")
        return numbers

    def _draws_for(self, size: int) -> int:
        return max(size // self.rows_per_draw, 1)

    def _numbers_at(self, places: NDArray[np.intp]) -> Numbers:
        first = self.buffer.held.start
        return first + (places - first) % self.buffer.size if first else places

    def _gather(
        self, numbers: Numbers, rng: np.random.Generator, device: torch.device, trained: list[Numbers]
    ) -> Iterator[Batch]:
        """A minibatch for each row of `numbers [count, draws]`. `trained` gets the numbers of the minibatches' rows."""
        ring, on_device = ring_of(self.buffer), self._copy_on(device)
        if not self._arranges and (on_device or device.type == "cpu"):  # a captured step gathers such rows itself
            trained.append(numbers.ravel())
            places = numbers % ring.size
            if on_device:
                return map(on_device.batch, _moved({"places": places}, device)["places"])
            return map(ring.storage.batch, places)

        def minibatches(part: Numbers) -> Iterator[Batch]:
            rows = self.arrange(part.ravel(), rng)
            trained.append(rows.pop("number") if "number" in rows else part.ravel().repeat(self.rows_per_draw))
            whole = self._filled(rows, on_device or ring.storage, device if on_device else _CPU)
            parted = map_leaves(lambda leaf: leaf.unflatten(0, (len(part), -1)), to_device(whole, device))
            return (map_leaves(itemgetter(place), parted) for place in range(len(part)))

        most = _FRAMES_A_TRANSFER if ring.stacks and device.type == "cpu" else _ROWS_A_TRANSFER
        rounds = in_rounds(len(numbers), numbers.shape[1] * self.rows_per_draw, most)
        return itertools.chain.from_iterable(map(minibatches, np.split(numbers, np.cumsum(rounds)[:-1])))

    def _filled(self, rows: Tree, storage: Storage, device: torch.device) -> Tree:
        arrays = map_leaves(lambda leaf: leaf.numbers % self.buffer.size if type(leaf) is Stored else leaf, rows)
        pairs = zip(leaves(rows), leaves(_moved(arrays, device)), strict=True)
        return with_leaves(
            rows, (storage.take(it.path, own) if type(it) is Stored else own for (_, it), (_, own) in pairs)
        )

    def _copy_on(self, device: torch.device) -> Storage | None:
        if device.type == "cpu" or not self._on_device:
            return None
        try:
            if self._device_copy is None or self._device_copy.ring is not ring_of(self.buffer):
                self._device_copy = DeviceCopy(ring_of(self.buffer), device)
            self._device_copy.catch_up()
        except DoesNotFit as reason:
            logger.warning("The replay stays in the host's memory, because on %s %s.", device, reason)
            self._on_device, self._device_copy = False, None
        return self._device_copy.storage if self._device_copy else None


def _moved(arrays: Tree, device: torch.device) -> Tree:
    return to_device(map_leaves(as_float32_tensor, arrays), device)
