"""The parts of the stock networks.

`in_numpy()` gives a part's twin over the same weights. A twin takes `[N, 1, K]`: multiplied row by row, an env's result
has the same bits whichever envs share its batch, which a plain matrix product does not promise.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

Array = NDArray[Any]
Twin = Callable[[Array], Array]

_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Twin]] = {
    "tanh": (torch.tanh_, lambda x: np.tanh(x, out=x)),
    "relu": (torch.relu_, lambda x: np.maximum(x, 0, out=x)),
}


class Dense(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gain: float | None = None) -> None:
        """With a `gain` the weights start orthogonal and the bias at zero."""
        super().__init__(inputs, outputs)
        if gain is not None:
            nn.init.orthogonal_(self.weight, gain)
            nn.init.zeros_(self.bias)

    def in_numpy(self) -> Twin:
        weight, bias = self.weight.detach().numpy().T, self.bias.detach().numpy()

        def dense(x: Array) -> Array:
            y: Array = x @ weight
            y += bias
            return y

        return dense


class MLPEncoder(nn.Module):
    """Flattens a Box observation, or spreads a Discrete one into a one-hot vector, and applies the hidden layers."""

    def __init__(self, space: Any, hidden: Sequence[int], activation: str, gain: float | None = None) -> None:
        super().__init__()
        self._classes = int(getattr(space, "n", 0))
        self._first = int(getattr(space, "start", 0))
        self._scale = 1 / 255 if space.dtype == np.uint8 and not self._classes and space.high.max() == 255 else 1.0
        self._activation = activation
        sizes = [self._classes or math.prod(space.shape), *hidden]
        self.features = sizes[-1]
        self.layers: Any = nn.ModuleList(Dense(inputs, outputs, gain) for inputs, outputs in itertools.pairwise(sizes))

    def forward(self, obs: Tensor) -> Tensor:
        x = obs if obs.dim() == 2 else obs.reshape(len(obs), -1)
        if self._classes:
            x = x == torch.arange(self._first, self._first + self._classes, device=x.device)
        if not x.is_floating_point():
            x = x.float() * self._scale
        activate = _ACTIVATIONS[self._activation][0]
        for layer in self.layers:
            x = activate(F.linear(x, layer.weight, layer.bias))
        return x

    def in_numpy(self) -> Twin:
        layers = [layer.in_numpy() for layer in self.layers]
        activate = _ACTIVATIONS[self._activation][1]
        classes = np.arange(self._first, self._first + self._classes)

        def encode(obs: Array) -> Array:
            x = obs.reshape(len(obs), 1, -1)
            if self._classes:
                x = x == classes
            if x.dtype.kind != "f":
                x = x.astype(np.float32) * np.float32(self._scale)
            for layer in layers:
                x = activate(layer(x))
            return x

        return encode
