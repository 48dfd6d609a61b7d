"""Stores a replay's large observations so that each distinct frame is held once.

A frame is identified by a 128-bit digest of its bytes, so nothing is assumed about the env. Only equal frames are
shared: those of a frame stack, an `obs` that is the previous step's `next_obs`, or a screen that stands still.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from ding_like.data.lazy_batch import take_rows

MIN_BYTES = 2048
"""Smaller observations are stored as they are."""
_MAX_STACK = 16


class FramePool:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], capacity: int) -> None:
        self.array = np.empty((capacity, *shape), dtype)
        """Freed slots are reused before new ones, so the untouched end of the array takes no memory."""
        self.stored = 0
        self.stored_as = np.zeros(capacity, np.int64)
        """What `stored` was when each slot was last written."""
        self._uses = np.zeros(capacity, np.int64)
        self._slots: dict[bytes, int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, frames: NDArray[Any]) -> NDArray[np.int32]:
        """Store the frames and return their slots. A frame stays until it is released as often as it was added."""
        slots = []
        for frame in np.ascontiguousarray(frames, self.array.dtype):
            if (slot := self._slots.get(digest := xxh3_128_digest(frame))) is None:
                slot = self._slots[digest] = self._free.pop() if self._free else self._new_slot()
                self.array[slot], self.stored_as[slot] = frame, self.stored
                self.stored += 1
            slots.append(slot)
        np.add.at(self._uses, slots, 1)
        return np.array(slots, np.int32)

    def release(self, slots: NDArray[np.int32]) -> None:
        np.subtract.at(self._uses, slots, 1)
        for slot in np.unique(slots[self._uses[slots] == 0]).tolist():
            del self._slots[xxh3_128_digest(self.array[slot])]
            self._free.append(slot)

    def _new_slot(self) -> int:
        if (count := len(self._slots)) == len(self.array):
            # A new array, since a save may be reading the old one.
            grown = np.empty((2 * count, *self.array.shape[1:]), self.array.dtype)
            grown[:count] = self.array
            self.array = grown
            self._uses, self.stored_as = np.pad(self._uses, (0, count)), np.pad(self.stored_as, (0, count))
        return count


class Stack(NamedTuple):
    """How one leaf of an observation is cut into frames."""

    pool: int
    axis: int | None
    """The dimension that counts the frames: the first, the last, or None if the leaf is one frame."""

    def cut(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reshape observations from `[rows, ...]` to `[rows, frames, ...]`."""
        return values[:, None] if self.axis is None else np.moveaxis(values, self.axis or 1, 1)

    def join(self, frames: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Rebuild `[rows, ...]` observations from the pool's `frames` and `slots [rows, frames]`."""
        stacked: torch.Tensor = take_rows(frames, slots.flatten()).unflatten(0, slots.shape)
        return stacked[:, 0] if self.axis is None else stacked.movedim(1, self.axis or 1).contiguous()


def stack_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) >= 3 and shape[0] <= _MAX_STACK:
        return 0
    return -1 if len(shape) == 3 and shape[-1] <= _MAX_STACK and shape[-1] not in (1, 3) else None


def is_worth_sharing(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return name.partition(".")[0] in ("obs", "next_obs") and math.prod(shape) * dtype.itemsize >= MIN_BYTES
