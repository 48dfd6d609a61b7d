"""Joins the values of a team's agents into the team's value."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.model.layers import Dense


class Mixer(nn.Module):
    """Two layers whose weights follow from the team's state, and are never negative (Rashid et al., 2018).

    So the team's value is highest when each agent's is, and an agent can act by its own values alone.
    """

    def __init__(self, encoder: nn.Module, features: int, agents: int, size: int) -> None:
        super().__init__()
        self.encoder, self._agents = encoder, agents
        self.first, self.bias = Dense(features, agents * size), Dense(features, size)
        self.second, self.value = Dense(features, size), Dense(features, 1)

    def forward(self, values: Tensor, obs: Any) -> Tensor:
        """From `values [B, agents]` to `[B]`. `obs` has the `team_state`, as `[B, ...]`."""
        state = self.encoder(obs)
        weights = self.first(state).abs().unflatten(1, (self._agents, -1))
        hidden = F.elu((values[..., None] * weights).sum(1) + self.bias(state))
        mixed: Tensor = (hidden * self.second(state).abs()).sum(1) + self.value(state)[:, 0]
        return mixed
