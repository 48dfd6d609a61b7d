"""Scales an input by the data, so that its dtype, bounds and units do not matter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.model.layers import Array, Twin

SMALLEST_VARIANCE = 1e-24
"""Below it a number counts as constant, and is only shifted."""
_MOST_ELEMENTS = 2**21
"""Of a larger batch, `fit` takes evenly spaced rows."""


def joined_moments(share: Any, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, Any]:
    """The mean and variance of two samples together (Chan et al., 1979). `share` is the part that the new one makes."""
    gap = new[0] - old[0]
    return old[0] + share * gap, (1 - share) * (old[1] + share * gap**2) + share * new[1]


class Scaler(nn.Module):
    """Shifts and scales each number by its running mean and deviation.

    The statistics are buffers, so the model takes raw observations wherever its weights go. Until `fit`, it only
    multiplies by `scale`. Large results are squeezed towards a limit: clipping would make rare values all alike.
    """

    moments: Tensor
    """The count, the mean and the variance."""
    terms: Tensor
    """The shift and the scale."""
    limit: Tensor
    _LIMIT = 10.0

    def __init__(self, shape: tuple[int, ...], scale: float) -> None:
        """Where `shape` has a 1, or an input has further leading dimensions, the numbers share their statistics."""
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, *shape, dtype=torch.float64))
        self.register_buffer("terms", torch.stack([torch.zeros(shape), torch.full(shape, scale)]))
        self.register_buffer("limit", torch.tensor(math.inf))

    @property
    def is_fitted(self) -> bool:
        return bool(self.limit.isfinite())

    def forward(self, x: Tensor) -> Tensor:
        z = (x.float() - self.terms[0]) * self.terms[1]
        return z / (z.abs() / self.limit + 1)

    def in_numpy(self) -> Twin:
        (shift, scale), limit = self.terms.numpy(), self.limit.numpy()

        def scaled(x: Array) -> Array:
            z = (x.astype(np.float32, copy=False) - shift) * scale
            result: Array = z / (np.abs(z) / limit + 1)
            return result

        return scaled

    def show_zeros(self) -> None:
        """Until `fit`. The first actions then do not depend on the inputs' units either."""
        self.terms[1] = 0

    def fit(self, x: Tensor, weight: float) -> None:
        """Add a batch that stands for `weight` steps."""
        if (rows := max(_MOST_ELEMENTS // x[0].numel(), 2)) < len(x):
            x = x[:: len(x) // rows | 1]  # odd, or it might meet only some of the envs
        count, mean, variance = self.moments
        shared = [dim for dim in range(-x.dim(), 0) if -dim > mean.dim() or mean.shape[dim] == 1]
        new = [it.reshape(mean.shape) for it in torch.var_mean(x.float().double(), shared, correction=0)]
        mean, variance = joined_moments(weight / (count + weight), (mean, variance), new[::-1])
        self.moments.copy_(torch.stack([count + weight, mean, variance]))
        self.terms.copy_(torch.stack([mean, torch.where(variance > SMALLEST_VARIANCE, variance.rsqrt(), 1)]))
        self.limit.fill_(self._LIMIT)


class ImageScaler(Scaler):
    """One mean and deviation a channel. It clips, far out, since squeezing would take three more passes over pixels."""

    _LIMIT = 100.0

    def forward(self, x: Tensor) -> Tensor:
        shifted = x - self.terms[0] if x.is_floating_point() else x.float().sub_(self.terms[0])
        return shifted.mul_(self.terms[1]).clamp_(-self.limit, self.limit)
