"""Draws minibatches from a replay, uniformly or by priority, and moves them to the learner's device."""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.data.batches import in_rounds, joined, slices, to_device
from ding_like.data.lazy_batch import Batch, as_tree
from ding_like.data.replay.buffer import ReplayBuffer, ring_of
from ding_like.data.replay.device_copy import DeviceCopy, DoesNotFit
from ding_like.data.replay.priorities import Priorities
from ding_like.data.replay.ring import Ring
from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

_ROWS_A_TRANSFER = 8192
Measurements = dict[str, torch.Tensor]


class Sampler:
    """Samples on the host, or with `on_device` from a copy on the device. Both draw the same rows."""

    def __init__(self, buffer: ReplayBuffer, on_device: bool = False, prioritized: bool = False) -> None:
        self._buffer, self._on_device = buffer, on_device
        self._device_copy: DeviceCopy | None = None
        self._prioritized = prioritized
        if prioritized and self._has_own_sample():
            raise PipelineError(
                "replay.prioritized chooses the rows itself, so it cannot use the buffer's own sample()"
            )

    def batches(self, size: int, count: int, rng: np.random.Generator, device: torch.device) -> Iterator[Batch]:
        """`count` minibatches of `size` rows, drawn uniformly or by the buffer's own `sample`."""
        if self._has_own_sample():
            drawn = (self._buffer.sample(some * size, rng) for some in in_rounds(count, size, _ROWS_A_TRANSFER))
            return itertools.chain.from_iterable(slices(to_device(rows, device), size) for rows in drawn)
        ring, rounds = ring_of(self._buffer), in_rounds(count, size)

        def gather(some: int) -> Iterator[Batch]:
            return self._gather(ring, ring.draw(some * size, rng).reshape(some, size), device)

        return gather(count) if len(rounds) == 1 else itertools.chain.from_iterable(map(gather, rounds))

    def train_by_priority(
        self,
        train: Callable[[Iterator[Batch]], Measurements],
        size: int,
        count: int,
        rng: np.random.Generator,
        device: torch.device,
        alpha: float,
        beta: float,
    ) -> Measurements:
        """Give `train` minibatches with the leaf `importance`. The `td_error` that it measures sets the priorities."""
        ring, rounds = ring_of(self._buffer), []
        for some in in_rounds(count, size):
            places, importance = self._priorities.draw(ring, size, some, beta, rng)
            rounds.append(measured := train(self._weighted(places, importance, device)))
            if (errors := measured.pop("td_error", None)) is None or errors.shape != places.shape:
                raise ConfigError(
                    "replay.prioritized needs each row's error, but the algorithm gives none. Have its loss weight the "
                    "rows by batch['importance'], and return `td_error` [B] with its scalars."
                )
            self._priorities.update(places, errors.numpy(force=True), alpha)
        return joined(rounds)

    def peek(self, count: int, rng: np.random.Generator) -> Tree:
        """Rows for statistics. A subclass's `sample` may record what it gave, so it is asked only if it stores them."""
        return ReplayBuffer.sample(self._buffer, count, rng) if self._buffer.held else self._buffer.sample(count, rng)

    def state_dict(self) -> dict[str, Any]:
        return self._priorities.state_dict() if self._prioritized else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._prioritized and "priorities" in state:
            self._priorities.load_state_dict(state)

    @cached_property
    def _priorities(self) -> Priorities:
        """Allocated at the first use, so that only the node which learns pays for them."""
        return Priorities(self._buffer.size)

    def _has_own_sample(self) -> bool:
        return getattr(self._buffer.sample, "__func__", None) is not ReplayBuffer.sample

    def _gather(self, ring: Ring, places: NDArray[np.intp], device: torch.device) -> Iterator[Batch]:
        """A minibatch for each row of `places [count, size]`."""
        if device.type == "cpu":
            return map(ring.batch, places)
        if device_copy := self._copy_on(device, ring):
            return map(device_copy.batch, _moved(places, device))
        size = places.shape[1]
        parts = np.split(places, np.cumsum(in_rounds(len(places), size, _ROWS_A_TRANSFER))[:-1])
        return (rows for part in parts for rows in slices(to_device(as_tree(ring.batch(part.ravel())), device), size))

    def _weighted(self, places: NDArray[np.intp], importance: NDArray[Any], device: torch.device) -> Iterator[Batch]:
        pairs = zip(self._gather(ring_of(self._buffer), places, device), _moved(importance, device), strict=True)
        return (as_tree(rows) | {"importance": weights} for rows, weights in pairs)

    def _copy_on(self, device: torch.device, ring: Ring) -> DeviceCopy | None:
        if self._on_device:
            try:
                if self._device_copy is None or self._device_copy.ring is not ring:
                    self._device_copy = DeviceCopy(ring, device)
                self._device_copy.catch_up()
            except DoesNotFit as reason:
                logger.warning("The replay stays in the host's memory, because on %s %s.", device, reason)
                self._on_device, self._device_copy = False, None
        return self._device_copy


def _moved(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    moved: torch.Tensor = to_device({"array": torch.from_numpy(array)}, device)["array"]
    return moved
