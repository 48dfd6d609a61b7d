"""Scales an input by the data, so that its dtype, bounds and units do not matter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.model.layers import Array

SMALLEST_VARIANCE = 1e-24
"""Below it a number counts as constant, and is only shifted."""
_MOST_ELEMENTS, _MOST_ROWS = 2**21, 2**13
"""Of a larger batch, `fit` takes evenly spaced rows."""
_LARGEST = 1e25
"""Inputs are cut here, so that no product with a scale overflows."""
_REACH = 5


def joined_moments(share: Any, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, Any]:
    """The mean and variance of two samples together (Chan et al., 1979). `share` is the part that the new one makes."""
    gap = new[0] - old[0]
    return old[0] + share * gap, (1 - share) * (old[1] + share * gap**2) + share * new[1]


def _are_usual(rows: Array) -> Array:
    """Return False for each column's outliers, such as a 9999 for "no reading", which would dominate the statistics.

    They lie beyond the range of the inner values by `_REACH` times its width. A value counts once however often it
    occurs, so a frequent code is stray too. Only a zero that fills most of its column never is.
    """
    ordered = np.sort(np.ascontiguousarray(rows.T))
    gaps = np.diff(ordered, prepend=ordered[:, :1])
    ranks = np.cumsum(gaps > 0, 1, np.int32)
    highest = ranks[:, -1:]
    stray = np.minimum(highest // 2, 1 + highest // 128)
    low, high = (ordered[range(len(ordered)), (ranks < rank).sum(1)] for rank in (stray, highest - stray))
    is_sparse = ordered[:, len(rows) // 2] == 0
    low, high = np.where(is_sparse, np.minimum(low, 0), low), np.where(is_sparse, np.maximum(high, 0), high)
    reach = _REACH * np.maximum(high - low, gaps.min(1, where=gaps > 0, initial=_LARGEST))
    usual: Array = (low - reach <= rows) & (rows <= high + reach)
    return usual


class Scaler(nn.Module):
    """Shifts and scales each number by its running mean and deviation, without outliers.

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
        """The numbers along an input's further leading dimensions share their statistics."""
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, *shape, dtype=torch.float64))
        self.register_buffer("terms", torch.stack([torch.zeros(shape), torch.full(shape, scale)]))
        self.register_buffer("limit", torch.tensor(math.inf))
        self.eval()  # a pass changes no buffer, so the learner need not make any for them

    @property
    def is_fitted(self) -> bool:
        return bool(self.limit.isfinite())

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point() or x.element_size() < 4:
            z = (x.float().clamp(-_LARGEST, _LARGEST) - self.terms[0]) * self.terms[1]
        else:  # float32 would lose the last digits of a large count
            z = (x.double() - self.moments[1]).float() * self.terms[1]
        return z / (z.abs() / self.limit + 1)

    def show_zeros(self) -> None:
        """Output zeros until the first `fit`, so that the first actions do not depend on the inputs' units."""
        self.terms[1] = 0

    def fit(self, x: Tensor, weight: float) -> None:
        """Add a batch that stands for `weight` steps."""
        if (rows := min(max(_MOST_ELEMENTS // x[0].numel(), 2), _MOST_ROWS)) < len(x):
            x = x[:: len(x) // rows | 1]  # odd, or it might meet only some of the envs
        count, mean, variance = self.moments
        new = [it.to(mean.device).reshape(mean.shape) for it in self._moments_of(x.double())]
        mean, variance = joined_moments(weight / (count + weight), (mean, variance), new)
        self.moments.copy_(torch.stack([count + weight, mean, variance]))
        self.terms.copy_(torch.stack([mean, torch.where(variance > SMALLEST_VARIANCE, variance.rsqrt(), 1)]))
        self.limit.fill_(self._LIMIT)

    def _moments_of(self, x: Tensor) -> Sequence[Tensor]:
        rows = x.reshape(-1, x.shape[-1]).clamp(-_LARGEST, _LARGEST).cpu().numpy()
        usual = _are_usual(rows)
        return [torch.from_numpy(it) for it in (rows.mean(0, where=usual), rows.var(0, where=usual))]


class ImageScaler(Scaler):
    """One mean and deviation a channel. It clips, far out, since squeezing would take three more passes over pixels."""

    _LIMIT = 100.0

    def forward(self, x: Tensor) -> Tensor:
        # Repeated along a row of pixels, since with channels last a loop over a few channels is five times slower.
        terms = self.terms.expand(-1, -1, -1, x.shape[-1]).contiguous(memory_format=torch.channels_last)
        shifted = x - terms[0] if x.is_floating_point() else x.float().sub_(terms[0])
        return shifted.mul_(terms[1]).clamp_(-self.limit, self.limit)

    def _moments_of(self, x: Tensor) -> Sequence[Tensor]:
        """Return the mean and variance of all pixels.

        With few colours, the background would often pass for an outlier.
        """
        return torch.var_mean(x, (0, 2, 3), correction=0)[::-1]
