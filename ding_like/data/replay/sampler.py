"""Draws minibatches from a replay, and moves them to the learner's device by the cheapest route."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.data.batches import in_rounds, slices, to_device
from ding_like.data.lazy_batch import Batch, as_tree
from ding_like.data.replay.buffer import ReplayBuffer, ring_of
from ding_like.data.replay.device_copy import DeviceCopy, DoesNotFit
from ding_like.data.replay.ring import Ring

logger = logging.getLogger("ding_like")

_ROWS_AT_ONCE = 8192


def has_own_sample(buffer: ReplayBuffer) -> bool:
    return getattr(buffer.sample, "__func__", None) is not ReplayBuffer.sample


class Sampler:
    """Samples on the host or from a copy on the device. Every route draws the same rows."""

    def __init__(self, buffer: ReplayBuffer, device: torch.device, on_device: bool) -> None:
        self._buffer, self._device, self._on_device = buffer, device, on_device
        self._device_copy: DeviceCopy | None = None

    def batches(self, size: int, count: int, rng: np.random.Generator) -> Iterator[Batch]:
        ring = None if has_own_sample(self._buffer) else ring_of(self._buffer)
        if ring and self._device.type == "cpu" and count * size <= _ROWS_AT_ONCE:
            return map(ring.batch, ring.draw(count * size, rng).reshape(count, size))
        return self._in_rounds(ring, size, count, rng)

    def _in_rounds(self, ring: Ring | None, size: int, count: int, rng: np.random.Generator) -> Iterator[Batch]:
        device_copy = self._copy_on_device(ring) if ring and self._device.type != "cpu" else None
        if ring is None or (device_copy is None and self._device.type != "cpu"):
            for some in in_rounds(count, size, _ROWS_AT_ONCE):  # many minibatches in one draw and one transfer
                yield from slices(to_device(self._buffer.sample(some * size, rng), self._device), size)
            return
        for some in in_rounds(count, size):
            places = ring.draw(some * size, rng).reshape(some, size)
            if device_copy is None:
                yield from map(ring.batch, places)
            else:
                yield from map(
                    device_copy.batch, to_device({"places": torch.from_numpy(places)}, self._device)["places"]
                )

    def weighted(self, places: NDArray[np.intp], importance: NDArray[np.float32]) -> Iterator[Batch]:
        """Yield a minibatch for each row of `places [count, size]`, with its weights as the leaf `importance`."""
        ring, device = ring_of(self._buffer), self._device
        drawn = {"places": torch.from_numpy(places), "importance": torch.from_numpy(importance)}
        if device.type != "cpu" and (device_copy := self._copy_on_device(ring)):
            for rows, weights in zip(*to_device(drawn, device).values(), strict=True):
                yield as_tree(device_copy.batch(rows)) | {"importance": weights}
        else:
            for own, weights in zip(places, drawn["importance"], strict=True):
                yield to_device(as_tree(ring.batch(own)) | {"importance": weights}, device)

    def _copy_on_device(self, ring: Ring) -> DeviceCopy | None:
        if self._on_device:
            try:
                if self._device_copy is None or self._device_copy.ring is not ring:
                    self._device_copy = DeviceCopy(ring, self._device)
                self._device_copy.catch_up()
            except DoesNotFit as reason:
                logger.warning("The replay stays in the host's memory, because on %s %s.", self._device, reason)
                self._on_device, self._device_copy = False, None
        return self._device_copy
