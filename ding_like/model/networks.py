"""The stock networks: an encoder with heads. With a stock encoder, `in_numpy()` returns a numpy version for acting."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ding_like.model.encoders import Encoder, Flat, Image, OneHot, Rows
from ding_like.model.layers import Array, Chain, Core, Dense, Mlp, head, layers_of
from ding_like.model.scaler import ImageScaler, Scaler
from ding_like.values.tree import map_leaves

NumpyForward = Callable[[Any], dict[str, Array]]


class _Heads(nn.Module):
    def __init__(
        self,
        encoder: nn.Module,
        critic_encoder: nn.Module | None,
        features: int,
        actions: int,
        is_continuous: bool,
        settings: Any,
    ) -> None:
        """Without a `critic_encoder` both heads share `encoder`. `settings` is the config's `model`."""
        super().__init__()
        self.encoder, self.critic_encoder = encoder, critic_encoder
        inputs = settings.rnn_size if settings.rnn else features
        self.actor = head(inputs, settings.actor_hidden, actions, settings.activation, gain=0.01)
        self.critic = head(inputs, settings.critic_hidden, 1, settings.activation, gain=1.0)
        self.log_std = nn.Parameter(torch.full((actions,), float(settings.log_std))) if is_continuous else None
        if settings.rnn:
            count = 1 if critic_encoder is None else 2
            self.cores: Any = nn.ModuleList(Core(settings.rnn, features, settings.rnn_size) for _ in range(count))

    def _outputs(self, for_actor: Tensor, for_critic: Tensor) -> dict[str, Tensor]:
        action, value = self.actor(for_actor), self.critic(for_critic).squeeze(-1)
        if self.log_std is None:
            return {"logits": action, "value": value}
        return {"mean": action, "log_std": self.log_std.expand_as(action), "value": value}


class ActorCritic(_Heads):
    def forward(self, obs: Any) -> dict[str, Tensor]:
        features = self.encoder(obs)
        return self._outputs(features, features if self.critic_encoder is None else self.critic_encoder(obs))

    def in_numpy(self, chain: Chain) -> NumpyForward:
        assert isinstance(self.encoder, Encoder)
        actor = self.encoder.in_numpy(chain, layers_of(self.actor))
        if self.log_std is None:
            return lambda obs: {"logits": actor(obs)[:, 0]}
        log_std = self.log_std.detach().numpy()[None]
        return lambda obs: {"mean": (mean := actor(obs)[:, 0]), "log_std": log_std.repeat(len(mean), axis=0)}


class RecurrentActorCritic(_Heads):
    """Each encoder has a core of its own between it and the heads."""

    def initial_state(self, count: int) -> list[Tensor]:
        return [core.cell.weight_hh.new_zeros(count, core.state_size) for core in self.cores]

    def forward(self, obs: Any, state: list[Tensor], first: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        flat, encoders = map_leaves(lambda leaf: leaf.flatten(0, 1), obs), (self.encoder, self.critic_encoder)
        results = [
            core(encoder(flat).unflatten(0, first.shape), own, first)
            for encoder, core, own in zip(encoders, self.cores, state, strict=False)
            if encoder is not None
        ]
        return self._outputs(results[0][0], results[-1][0]), [after for _, after in results]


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

    def in_numpy(self, chain: Chain) -> NumpyForward:
        assert isinstance(self.encoder, Encoder)
        if self.state_value is None:
            plain = self.encoder.in_numpy(chain, layers_of(self.action_value))
            return lambda obs: {"q": plain(obs)[:, 0]}
        encode = self.encoder.in_numpy(chain)
        action_value, state_value = chain(layers_of(self.action_value)), chain(layers_of(self.state_value))

        def dueling(obs: Any) -> dict[str, Array]:
            q = action_value(features := encode(obs))
            q += state_value(features) - q.sum(-1, keepdims=True) / q.shape[-1]
            return {"q": q[:, 0]}

        return dueling


class TwinCritic(nn.Module):
    """Two estimates of an action's value, over one encoder."""

    def __init__(self, encoder: nn.Module, inputs: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(Mlp([inputs, *hidden, 1], activation) for _ in range(2))

    def forward(self, obs: Any, action: Tensor) -> list[Tensor]:
        joined = torch.cat([self.encoder(obs), action], -1)
        return [head(joined).squeeze(-1) for head in self.heads]


class ActorWithQ(nn.Module):
    """An actor with Q-critics. `forward` runs only the actor, and splits its output equally among `names`."""

    def __init__(self, encoder: nn.Module, actor: Mlp, names: Sequence[str], critic: TwinCritic) -> None:
        super().__init__()
        self.critic = critic  # first, so that with a shared encoder its parameters still lie together
        self.encoder, self.actor, self._names = encoder, actor, tuple(names)

    def forward(self, obs: Any) -> dict[str, Tensor]:
        return dict(zip(self._names, self.actor(self.encoder(obs)).chunk(len(self._names), -1), strict=True))

    def in_numpy(self, chain: Chain) -> NumpyForward:
        assert isinstance(self.encoder, Encoder)
        encode, actor = self.encoder.in_numpy(chain), chain(layers_of(self.actor))

        def forward(obs: Any) -> dict[str, Array]:
            parts = (out := actor(encode(obs))).reshape(len(out), len(self._names), -1)
            return {name: parts[:, place].copy() for place, name in enumerate(self._names)}

        return forward


HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NETWORKS = (ActorCritic, QNetwork, ActorWithQ)
_WITH_TWINS = (*_NETWORKS, TwinCritic, Mlp, Encoder, Flat, Scaler, OneHot, Dense, nn.ModuleList)
_SMALL = (*_WITH_TWINS, RecurrentActorCritic, Core, nn.LSTMCell, nn.GRUCell)
_LARGE = (Image, ImageScaler, Rows, nn.Conv2d, nn.LSTM)
_SMALL_OF_TORCH = (
    *(nn.Sequential, nn.Linear, nn.Flatten, nn.Identity, nn.Dropout, nn.LayerNorm),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid),
)


def has_twin(model: nn.Module) -> TypeGuard[ActorCritic | QNetwork | ActorWithQ]:
    return type(model) in _NETWORKS and _made_of(model, _WITH_TWINS)


def is_stock(model: nn.Module) -> bool:
    return _made_of(model, (*_SMALL, *_LARGE))


def is_worth_capturing(model: nn.Module) -> bool:
    """Whether it is known to keep no state in Python, and is made of operations so small that Python dominates."""
    return _made_of(model, (*_SMALL, *_SMALL_OF_TORCH))


def _made_of(model: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether every module is exactly one of `kinds`, and no module or parameter has a hook."""
    return not any(parameter._backward_hooks for parameter in model.parameters()) and all(
        type(part) in kinds and not any(getattr(part, hooks) for hooks in HOOKS) for part in model.modules()
    )
