"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form: one gradient step for each short rollout."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from ding_like.learning.distributions import distribution_for
from ding_like.learning.losses import Measured, actor_critic_loss, advantages_in
from ding_like.learning.policy import Policy
from ding_like.learning.stock_networks import actor_with_value
from ding_like.model.layers import Array
from ding_like.values.tree import Tree


class A2CPolicy(Policy):
    """For every kind of action, with or without memory."""

    name = config_from = "a2c"
    adam_betas, adam_eps = (0.0, 0.99), 1e-5  # without momentum Adam is RMSprop, with its first steps unbiased

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = distribution_for(self.spaces)
        return {**self._actions.outputs, "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_value(self, encoder, self._actions.size)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        return {"action": self._actions.sample(out, noise)[0]}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self._actions.mode(out)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        out = self.forward(batch)
        logp, entropy = self._actions.score(out, batch["action"])
        policy_loss = -(advantages_in(batch, self.cfg.learn) * logp).mean()
        return actor_critic_loss(policy_loss, out["value"], batch["ret"], entropy, self.cfg.learn)
