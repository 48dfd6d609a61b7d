"""An encoder with the stock heads. If that is stock too, `in_numpy()` gives what acting needs."""

from collections.abc import Callable
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.model.layers import Array, Dense, MLPEncoder

NumpyForward = Callable[[Array], dict[str, Array]]


class ActorCritic(nn.Module):
    def __init__(
        self, encoder: nn.Module, critic_encoder: nn.Module | None, features: int, actions: int, continuous: bool
    ) -> None:
        """Without a `critic_encoder` both heads share `encoder`."""
        super().__init__()
        self.encoder, self.critic_encoder = encoder, critic_encoder
        self.actor = Dense(features, actions, gain=0.01)
        self.critic = Dense(features, 1, gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(actions)) if continuous else None

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        features = self.encoder(obs)
        action = self.actor(features)
        value = self.critic(features if self.critic_encoder is None else self.critic_encoder(obs)).squeeze(-1)
        if self.log_std is None:
            return {"logits": action, "value": value}
        return {"mean": action, "log_std": self.log_std.expand_as(action), "value": value}

    def in_numpy(self) -> NumpyForward:
        assert isinstance(self.encoder, MLPEncoder)
        encode, actor = self.encoder.in_numpy(), self.actor.in_numpy()
        if self.log_std is None:
            return lambda obs: {"logits": actor(encode(obs))[:, 0]}
        log_std = self.log_std.detach().numpy()[None]
        return lambda obs: {"mean": actor(encode(obs))[:, 0], "log_std": np.repeat(log_std, len(obs), axis=0)}


class QNetwork(nn.Module):
    def __init__(self, encoder: nn.Module, features: int, actions: int, dueling: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.action_value = Dense(features, actions)
        self.state_value = Dense(features, 1) if dueling else None

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        features = self.encoder(obs)
        q = self.action_value(features)
        if self.state_value is not None:
            q = q + (self.state_value(features) - q.mean(-1, keepdim=True))
        return {"q": q}

    def in_numpy(self) -> NumpyForward:
        assert isinstance(self.encoder, MLPEncoder)
        encode, action_value = self.encoder.in_numpy(), self.action_value.in_numpy()
        state_value = None if self.state_value is None else self.state_value.in_numpy()

        def forward(obs: Array) -> dict[str, Array]:
            features = encode(obs)
            q = action_value(features)
            if state_value is not None:
                q += state_value(features) - q.sum(-1, keepdims=True) / q.shape[-1]
            return {"q": q[:, 0]}

        return forward


def is_stock(model: nn.Module) -> TypeGuard[ActorCritic | QNetwork]:
    """Whether `model` computes just what this package wrote: no part is a user's, subclassed or hooked."""
    ours = (ActorCritic, QNetwork, MLPEncoder, Dense, nn.ModuleList)
    return type(model) in ours[:2] and all(
        type(part) in ours and not part._forward_hooks and not part._forward_pre_hooks for part in model.modules()
    )
