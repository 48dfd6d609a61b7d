"""The parts of the stock networks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

Array = NDArray[Any]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh_, "relu": torch.relu_}


def initialise(layer: Any, gain: float | None) -> None:
    """With a `gain` the weights start orthogonal and the bias at zero."""
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)


class Dense(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gain: float | None = None) -> None:
        super().__init__(inputs, outputs)
        initialise(self, gain)


class Mlp(nn.Module):
    def __init__(self, sizes: Sequence[int], activation: str, gain: float | None = None) -> None:
        """Build an MLP without a final activation. With a `gain` for the last layer, all layers start orthogonal."""
        super().__init__()
        gains = [*[gain and math.sqrt(2)] * (len(sizes) - 2), gain]
        self.layers: Any = nn.ModuleList(map(Dense, sizes[:-1], sizes[1:], gains))
        self.activations = [*[activation] * (len(self.layers) - 1), None]

    def forward(self, x: Tensor) -> Tensor:
        for layer, activation in zip(self.layers, self.activations, strict=True):
            x = ACTIVATIONS[activation](layer(x)) if activation else layer(x)
        return x


def head(inputs: int, hidden: Sequence[int], outputs: int, activation: str, gain: float | None = None) -> Dense | Mlp:
    return Mlp([inputs, *hidden, outputs], activation, gain) if hidden else Dense(inputs, outputs, gain)


class Core(nn.Module):
    """An LSTM or GRU over env steps. Its state is one tensor, in which an LSTM has its cell behind its output."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, size)
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(self, features: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """From `features [T, B, F]`, `state [B, S]` and `first [T, B]`: each step's output, and the last state."""
        parts, outputs = state.split(self.cell.hidden_size, -1), []
        for x, keep in zip(features, (~first).unsqueeze(-1).to(state.dtype), strict=True):
            kept = [part * keep for part in parts]
            parts = self.cell(x, kept) if len(kept) == 2 else (self.cell(x, kept[0]),)
            outputs.append(parts[0])
        return torch.stack(outputs), torch.cat(parts, -1)


class Noisy(nn.Module):
    """A dense layer whose weights have learned, factorised noise (Fortunato et al., 2018).

    In training mode a batch shares one draw. In eval mode, in which envs act, each row has its own.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.mean = Dense(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))

    def forward(self, x: Tensor) -> Tensor:
        sizes = [self.mean.in_features, self.mean.out_features]
        normal = torch.randn(*(() if self.training else x.shape[:1]), sum(sizes), device=x.device)
        root = normal.abs().sqrt()
        of_inputs, of_outputs = torch.where(normal < 0, -root, root).split(sizes, -1)
        if not self.training:
            noisy: Tensor = self.mean(x) + F.linear(x * of_inputs, self.weight_sigma, self.bias_sigma) * of_outputs
            return noisy
        weight = self.mean.weight + self.weight_sigma * (of_outputs[:, None] * of_inputs)
        return F.linear(x, weight, self.mean.bias + self.bias_sigma * of_outputs)
