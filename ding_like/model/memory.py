"""Gives any network a memory over env steps, by putting a recurrent core behind each of its encoders."""

from typing import Any

import torch
from torch import Tensor, nn

from ding_like.model.layers import Core
from ding_like.values.tree import map_leaves


class RecurrentEncoder(nn.Module):
    """Stands in a network where `encoder` would. Its features are the core's output and then the encoder's own."""

    def __init__(self, encoder: nn.Module, features: int, settings: Any) -> None:
        super().__init__()
        self.encoder, self.core = encoder, Core(settings.rnn, features, settings.rnn_size)
        self.features, self.key = settings.rnn_size + features, ""

    def unroll(self, obs: Any, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """`obs` and the features are flat, `[T * B, ...]`."""
        encoded = self.encoder(obs)
        remembered, state = self.core(encoded.unflatten(0, first.shape), state, first)
        return torch.cat([remembered.flatten(0, 1), encoded], -1), state

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        """`WithMemory` has unrolled every encoder, and passes their features in place of the observation."""
        return features[self.key]


class WithMemory(nn.Module):
    """A recurrent model from a network with a `RecurrentEncoder` for each encoder. It shows its attributes."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._encoders = [module for module in network.modules() if isinstance(module, RecurrentEncoder)]
        for place, encoder in enumerate(self._encoders):
            encoder.key = str(place)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(super().__getattr__("network"), name)

    def initial_state(self, count: int) -> list[Tensor]:
        return [it.core.cell.weight_hh.new_zeros(count, it.core.state_size) for it in self._encoders]

    def forward(self, obs: Any, state: list[Tensor], first: Tensor) -> tuple[dict[str, Any], list[Tensor]]:
        flat = map_leaves(lambda leaf: leaf.flatten(0, 1), obs)
        results = {it.key: it.unroll(flat, own, first) for it, own in zip(self._encoders, state, strict=True)}
        features = {key: own for key, (own, _) in results.items()}
        out = {**self.network(features), "critic_input": features}
        return map_leaves(lambda leaf: _by_step(leaf, first), out), [after for _, after in results.values()]


def _by_step(leaf: Any, first: Tensor) -> Any:
    is_by_row = isinstance(leaf, Tensor) and leaf.dim() and leaf.shape[0] == first.shape[0] * first.shape[1]
    return leaf.unflatten(0, first.shape) if is_by_row else leaf
