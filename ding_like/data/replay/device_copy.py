"""Mirrors a replay on the learner's device, so that a transition is transferred once and not each time it is drawn.

The host keeps the original, which is used for checkpoints, and for sampling if the copy outgrows the device.
"""

import numpy as np
import torch

from ding_like.data.batches import to_device
from ding_like.data.lazy_batch import Table, movable
from ding_like.data.replay.ring import Ring, Storage
from ding_like.values.tree import map_leaves

SHARE_OF_FREE_MEMORY = 0.5
"""The share of the device's free memory that the copy may take. The rest is for the model."""
_ROWS_AT_ONCE = 4096


class DoesNotFit(Exception):
    pass


class DeviceCopy:
    def __init__(self, ring: Ring, device: torch.device) -> None:
        self.ring, self._device = ring, device
        self._claim(sum(array.nbytes for array in (*ring.arrays, *(pool.array for pool in ring.pools))))
        self._table = Table(map_leaves(self._like, ring.table.tree))
        self._frames = [self._like(torch.from_numpy(pool.array)) for pool in ring.pools]
        self._rows_seen, self._frames_seen = 0, [0] * len(ring.pools)

    def catch_up(self) -> None:
        ring = self.ring
        for number, pool in enumerate(ring.pools):
            if len(old := self._frames[number]) < len(pool.array):
                self._claim(pool.array.nbytes)
                self._frames[number] = self._like(torch.from_numpy(pool.array))
                self._frames[number][: len(old)] = old
        for start in range(max(self._rows_seen, ring.held.start), ring.held.stop, _ROWS_AT_ONCE):
            self._copy(ring.places(start, min(start + _ROWS_AT_ONCE, ring.held.stop)))
        self._rows_seen, self._frames_seen = ring.held.stop, [pool.stored for pool in ring.pools]

    @property
    def storage(self) -> Storage:
        return self.ring.stored_in(self._table, self._frames)

    def _copy(self, places: np.ndarray) -> None:
        columns, used = self.ring.read(places)
        new = [(self._table.columns, places, columns)]
        for pool, slots, frames, seen in zip(self.ring.pools, used, self._frames, self._frames_seen, strict=True):
            fresh = slots[pool.stored_as[slots] >= seen].astype(np.int64)
            new.append(([frames], fresh, [pool.array[fresh]]))
        arrays = [array for _, at, values in new for array in (at, *values)]
        staged = {str(number): torch.from_numpy(array) for number, array in enumerate(arrays)}
        moved = iter(to_device(staged, self._device).values())
        for targets, _, _ in new:
            index = next(moved)
            for target in targets:
                movable(target).index_copy_(0, index, movable(next(moved)))

    def _like(self, host: torch.Tensor) -> torch.Tensor:
        try:
            return torch.empty(host.shape, dtype=host.dtype, device=self._device)
        except torch.OutOfMemoryError:  # another process has taken the memory since the check
            raise DoesNotFit("the device's memory is full") from None

    def _claim(self, size: int) -> None:
        if size > SHARE_OF_FREE_MEMORY * (free := free_memory(self._device)):
            raise DoesNotFit(
                f"it needs {size / 1e9:.3g} GB, which is over half of the {free / 1e9:.3g} GB that are free"
            )


def free_memory(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
