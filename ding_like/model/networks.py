"""The stock actors with their critics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ding_like.model.layers import Core, Mlp, head
from ding_like.values.tree import map_leaves


class _Heads(nn.Module):
    def __init__(
        self,
        encoder: nn.Module,
        critic_encoder: nn.Module | None,
        features: int,
        actions: int,
        continuous: int,
        settings: Any,
        has_critic: bool = True,
    ) -> None:
        """Without a `critic_encoder` both heads share `encoder`. `settings` is the config's `model`.

        The actor has `actions` outputs. The last `continuous` of them are means, and the others logits.
        """
        super().__init__()
        self.encoder, self.critic_encoder = encoder, critic_encoder
        inputs = settings.rnn_size if settings.rnn else features
        self.actor = head(inputs, settings.actor_hidden, actions, settings.activation, gain=0.01)
        self.critic = head(inputs, settings.critic_hidden, 1, settings.activation, gain=1.0) if has_critic else None
        self.log_std = nn.Parameter(torch.full((continuous,), float(settings.log_std))) if continuous else None
        self._logits = actions - continuous
        if settings.rnn:
            count = 1 if critic_encoder is None else 2
            self.cores: Any = nn.ModuleList(Core(settings.rnn, features, settings.rnn_size) for _ in range(count))

    def _outputs(self, for_actor: Tensor, for_critic: Tensor) -> dict[str, Tensor]:
        action, value = (
            self.actor(for_actor),
            {} if self.critic is None else {"value": self.critic(for_critic).squeeze(-1)},
        )
        if self.log_std is None:
            return {"logits": action, **value}
        split = self._logits
        out = {"logits": action[..., :split], "mean": action[..., split:]} if split else {"mean": action}
        return {**out, "log_std": self.log_std.expand_as(out["mean"]), **value}


class ActorCritic(_Heads):
    def forward(self, obs: Any) -> dict[str, Tensor]:
        features = self.encoder(obs)
        return self._outputs(features, features if self.critic_encoder is None else self.critic_encoder(obs))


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


class Critics(nn.Module):
    """Several estimates of the return over one encoder, each `[B, *shape]`. A discrete action is no input to them."""

    def __init__(self, encoder: nn.Module, heads: Sequence[Mlp], shape: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder, self.heads, self._shape = encoder, nn.ModuleList(heads), shape

    def forward(self, obs: Any, action: Tensor | None = None) -> list[Tensor]:
        joined = self.encoder(obs) if action is None else torch.cat([self.encoder(obs), action], -1)
        return [head(joined).view(-1, *self._shape) for head in self.heads]


class ActorWithQ(nn.Module):
    """An actor with Q-critics. `forward` runs only the actor, and splits its output equally among `names`."""

    def __init__(self, encoder: nn.Module, actor: Mlp, names: Sequence[str], critic: Critics) -> None:
        super().__init__()
        self.critic = critic  # first, so that with a shared encoder its parameters still lie together
        self.encoder, self.actor, self._names = encoder, actor, tuple(names)

    def forward(self, obs: Any) -> dict[str, Tensor]:
        return dict(zip(self._names, self.actor(self.encoder(obs)).chunk(len(self._names), -1), strict=True))
