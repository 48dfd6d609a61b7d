"""The stock networks that rate each discrete action: by a value, by quantiles of the return, or by its distribution."""

import itertools
from typing import Any

from torch import Tensor, nn

from ding_like.model.layers import ACTIVATIONS, Dense, Noisy, head


class QNetwork(nn.Module):
    """Action values from the features of `encoder`, with a dueling head under `model.dueling`."""

    def __init__(self, encoder: nn.Module, features: int, actions: int, settings: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.action_value = head(features, settings.actor_hidden, actions, settings.activation)
        self.state_value = head(features, settings.critic_hidden, 1, settings.activation) if settings.dueling else None

    def forward(self, obs: Any) -> dict[str, Tensor]:
        features = self.encoder(obs)
        q = self.action_value(features)
        if self.state_value is not None:
            q = q + (self.state_value(features) - q.mean(-1, keepdim=True))
        return {"q": q}


class QuantileNetwork(nn.Module):
    """`model.quantiles` quantiles of each action's return, and as `q` their mean."""

    def __init__(self, encoder: nn.Module, features: int, actions: int, settings: Any) -> None:
        super().__init__()
        self.encoder, self._shape = encoder, (actions, count := settings.quantiles)
        self.action_value = head(features, settings.actor_hidden, actions * count, settings.activation)
        self.state_value = (
            head(features, settings.critic_hidden, count, settings.activation) if settings.dueling else None
        )

    def forward(self, obs: Any) -> dict[str, Tensor]:
        features = self.encoder(obs)
        quantiles = self.action_value(features).unflatten(-1, self._shape)
        if self.state_value is not None:
            quantiles = _dueling(quantiles, self.state_value(features))
        return {"q": quantiles.mean(-1), "quantiles": quantiles}


class NoisyHead(nn.Module):
    def __init__(self, sizes: list[int], settings: Any) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(Noisy(*pair, settings.sigma) for pair in itertools.pairwise(sizes))
        self._activation = settings.activation

    def forward(self, x: Tensor, with_noise: bool) -> Tensor:
        for place, layer in enumerate(self.layers):
            x = (layer if with_noise else layer.mean)(ACTIVATIONS[self._activation](x) if place else x)
        return x


class NoisyCategoricalNetwork(nn.Module):
    """Each action's `log_p` of the returns in `atoms`, and their mean `noisy_q`. Only `q` is free of noise."""

    atoms: Tensor

    def __init__(self, encoder: nn.Module, features: int, actions: int, atoms: Tensor, settings: Any) -> None:
        super().__init__()
        self.encoder, self._shape = encoder, (actions, len(atoms))
        self.action_value = NoisyHead([features, *settings.actor_hidden, actions * len(atoms)], settings)
        self.state_value = (
            NoisyHead([features, *settings.critic_hidden, len(atoms)], settings) if settings.dueling else None
        )
        self.register_buffer("atoms", atoms)

    def forward(self, obs: Any) -> dict[str, Tensor]:
        features = self.encoder(obs)
        log_p, plain = self._log_p(features, with_noise=True), self._log_p(features, with_noise=False)
        return {"log_p": log_p, "noisy_q": (log_p.exp() * self.atoms).sum(-1), "q": (plain.exp() * self.atoms).sum(-1)}

    def _log_p(self, features: Tensor, with_noise: bool) -> Tensor:
        logits: Tensor = self.action_value(features, with_noise).unflatten(-1, self._shape)
        if self.state_value is not None:
            logits = _dueling(logits, self.state_value(features, with_noise))
        return logits.log_softmax(-1)


def with_layer_norm(encoder: nn.Module, features: int, settings: Any) -> tuple[nn.Module, int]:
    """`encoder` followed by the layers of `model.hidden`, each with a layer norm, and the resulting width."""
    sizes, activation = [features, *settings.hidden], {"relu": nn.ReLU, "tanh": nn.Tanh}[settings.activation]
    layers = [
        (Dense(inputs, outputs), nn.LayerNorm(outputs), activation()) for inputs, outputs in itertools.pairwise(sizes)
    ]
    return nn.Sequential(encoder, *itertools.chain(*layers)), sizes[-1]


def _dueling(by_action: Tensor, of_state: Tensor) -> Tensor:
    """From `[B, A, N]` and `[B, N]`."""
    return by_action + (of_state[:, None] - by_action.mean(1, keepdim=True))
