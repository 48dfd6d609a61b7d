"""The stock encoder: a part for each leaf of the observation, and hidden layers over what they give."""

import itertools
import math
from collections.abc import Container, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.errors import ConfigError
from ding_like.model.layers import ACTIVATIONS, Dense, initialise
from ding_like.model.scaler import ImageScaler, Scaler

_NATURE_SIDE = 36
"""The smallest image that the CNN of Mnih et al. (2015) takes."""


class Encoder(nn.Module):
    def __init__(
        self,
        leaves: Sequence[Any],
        settings: Any,
        gain: float | None,
        hidden: Sequence[int],
        scaled: Container[tuple[Any, ...]] = (),
    ) -> None:
        """`leaves` each have a `path` and a `space`, and `settings` is the config's `model`.

        The leaves whose paths are in `scaled` get a `Scaler`.
        """
        super().__init__()
        self._paths, self._activation = [leaf.path for leaf in leaves], settings.activation
        parts: list[Any] = [_part(leaf.space, settings, gain, leaf.path in scaled) for leaf in leaves]
        self.parts: Any = nn.ModuleList(parts)
        wanted = {"cnn": (Image, "of two to four dimensions"), "lstm": (Rows, "of shape (time, features)")}
        if settings.encoder in wanted and not any(type(part) is wanted[settings.encoder][0] for part in self.parts):
            raise ConfigError(
                f"model.encoder {settings.encoder} needs a Box {wanted[settings.encoder][1]}, but the observation has "
                f"{', '.join(str(leaf.space) for leaf in leaves)}. For a memory over env steps, set model.rnn."
            )
        sizes = [sum(part.features for part in parts), *hidden]
        self.features = sizes[-1]
        self.layers: Any = nn.ModuleList(Dense(inputs, outputs, gain) for inputs, outputs in itertools.pairwise(sizes))

    def forward(self, obs: Any) -> Tensor:
        encoded = [part(reduce(getitem, path, obs)) for path, part in zip(self._paths, self.parts, strict=True)]
        x: Tensor = encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1)
        activate = ACTIVATIONS[self._activation]
        for layer in self.layers:
            x = activate(F.linear(x, layer.weight, layer.bias))
        return x

    def fit_scalers(self, obs: Any, weight: float, keeps: bool = False) -> None:
        """Add a batch that stands for `weight` steps. A frozen encoder `keeps` the statistics that it has."""
        is_frozen = keeps or {parameter.requires_grad for parameter in self.parameters()} == {False}
        for path, part in zip(self._paths, self.parts, strict=True):
            if (scaler := getattr(part, "scaler", None)) is not None and not (is_frozen and scaler.is_fitted):
                scaler.fit(part.arranged(reduce(getitem, path, obs)), weight)


class Flat(nn.Module):
    def __init__(self, space: Any, is_scaled: bool) -> None:
        super().__init__()
        self.features, self._scale = math.prod(space.shape), _scale_of(space)
        self.scaler = Scaler((self.features,), self._scale) if is_scaled else None

    def arranged(self, x: Tensor) -> Tensor:
        return x if x.dim() == 2 else x.reshape(x.shape[0], -1)

    def forward(self, x: Tensor) -> Tensor:
        return _as_float(self.arranged(x), self._scale, self.scaler)


class OneHot(nn.Module):
    """Each component of a Discrete or MultiDiscrete becomes a one-hot vector."""

    component: Tensor
    value: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).astype(np.int64)
        values = [first + np.arange(count) for first, count in zip(np.ravel(space.start).tolist(), counts, strict=True)]
        self.features = int(counts.sum())
        self.register_buffer("component", torch.from_numpy(np.arange(len(counts)).repeat(counts)))
        self.register_buffer("value", torch.from_numpy(np.concatenate(values)))
        self.eval()  # a pass changes no buffer, so the learner need not make any for them

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], -1).long().index_select(1, self.component) == self.value).float()


class Image(nn.Module):
    """A CNN, for `(H, W)`, `(C, H, W)`, `(H, W, C)` or a stack of either of the last two."""

    def __init__(self, space: Any, gain: float | None, is_scaled: bool, width: int | None = None) -> None:
        """`width` is the first layer's number of channels, to which the other layers' sizes are in proportion."""
        super().__init__()
        shape = (1, *space.shape)[-3:]
        # Two equal neighbours are the sides. Otherwise the channels are the shorter end.
        self._channels_last = shape[1] != shape[2] and (shape[0] == shape[1] or shape[2] < shape[0])
        self._sides = shape[:2] if self._channels_last else shape[1:]
        self._scale, channels = _scale_of(space), math.prod(space.shape) // math.prod(self._sides)
        self.scaler = ImageScaler((channels, 1, 1), self._scale) if is_scaled else None
        if min(self._sides) >= _NATURE_SIDE:
            width = width or 32
            wide, self.features = 2 * width, 16 * width
            convolutions = [nn.Conv2d(channels, width, 8, 4), nn.Conv2d(width, wide, 4, 2), nn.Conv2d(wide, wide, 3)]
        else:
            width, stride = width or 16, 2 if min(self._sides) > 8 else 1
            convolutions = [nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, 2 * width, 3, stride, padding=1)]
            self.features = 8 * width
        for convolution in convolutions:
            initialise(convolution, gain)
        self.convolutions = nn.ModuleList(convolutions)
        with torch.no_grad():
            size = self._convolve(torch.zeros(1, channels, *self._sides)).numel()
        self.dense = Dense(size, self.features, gain)

    def arranged(self, x: Tensor) -> Tensor:
        return (x.movedim(-1, -3) if self._channels_last else x).reshape(x.shape[0], -1, *self._sides)

    def forward(self, x: Tensor) -> Tensor:
        x = self.arranged(x)
        # oneDNN and cuDNN both compute with channels last, which is cheapest to reach while the pixels are bytes.
        if x.stride(1) != 1 and x.shape[1] <= 4:  # in half the time of `contiguous`
            x = torch.stack(x.unbind(1), -1).permute(0, 3, 1, 2)
        x = self._convolve(_as_float(x.contiguous(memory_format=torch.channels_last), self._scale, self.scaler))
        return torch.relu_(self.dense(x.permute(0, 2, 3, 1).flatten(1)))

    def _convolve(self, x: Tensor) -> Tensor:
        for convolution in self.convolutions:
            x = torch.relu_(convolution(x))
        return x


class Rows(nn.Module):
    """An LSTM over the rows of one `(time, features)` observation. It gives its last output."""

    def __init__(self, space: Any, size: int, is_scaled: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(space.shape[1], size, batch_first=True)
        self.features, self._scale = size, _scale_of(space)
        self.scaler = Scaler((space.shape[1],), self._scale) if is_scaled else None

    def arranged(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor) -> Tensor:
        last: Tensor = self.lstm(_as_float(x, self._scale, self.scaler))[0][:, -1]
        return last


def _part(space: Any, settings: Any, gain: float | None, is_scaled: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHot(space)
    kind, dimensions = settings.encoder, len(space.shape)
    if kind == "lstm" and dimensions == 2:
        return Rows(space, settings.rnn_size, is_scaled)
    pixels = isinstance(space, Box) and _scale_of(space) != 1
    if kind == "cnn":
        is_image = 2 <= dimensions <= 4
    elif dimensions == 2:
        is_image = is_large_image(space)
    else:
        is_image = (dimensions == 3 or (dimensions == 4 and pixels)) and sorted(space.shape)[-2] >= 3
    return (
        Image(space, gain, is_scaled, settings.cnn_channels) if is_image and kind != "mlp" else Flat(space, is_scaled)
    )


def is_large_image(space: Any) -> bool:
    return _scale_of(space) != 1 and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= _NATURE_SIDE


def _scale_of(space: Any) -> float:
    return 1 / 255 if isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255 else 1.0


def _as_float(x: Tensor, scale: float, scaler: Scaler | None) -> Tensor:
    if scaler is not None:
        scaled: Tensor = scaler(x)
        return scaled
    return x if x.is_floating_point() else x.float().mul_(scale)
