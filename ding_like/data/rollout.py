"""One collector's `[T, N, ...]` arrays, allocated once and written in place."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ding_like.tensors import to_tree, treetensor_module

treetensor_module()  # now, so that the nodes share it and the first rollout does not wait for it


class Rollout:
    def __init__(self, observations: NDArray[Any]) -> None:
        """`observations` is the empty `[T, N, ...]` array for them."""
        self._lead = observations.shape[:2]
        self.arrays: dict[str, NDArray[Any]] = {
            "obs": observations,
            "next_obs": np.zeros_like(observations),
            "reward": np.zeros(self._lead, np.float32),
            "terminated": np.zeros(self._lead, bool),
            "truncated": np.zeros(self._lead, bool),
        }
        self._tensors = {name: torch.from_numpy(array) for name, array in self.arrays.items()}

    def put(self, step: int, values: dict[str, NDArray[Any]]) -> None:
        """Store one step's `[N, ...]` values. A name's first use allocates its array."""
        for name, value in values.items():
            if name not in self.arrays:
                dtype = np.float32 if value.dtype.kind == "f" else value.dtype
                self.arrays[name] = np.zeros((*self._lead, *value.shape[1:]), dtype)
                self._tensors[name] = torch.from_numpy(self.arrays[name])
            self.arrays[name][step] = value

    def tree(self) -> Any:
        """A treetensor tree over the same memory, valid until the next rollout begins."""
        return to_tree(self._tensors)
