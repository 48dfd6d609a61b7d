"""Proximal policy optimisation (Schulman et al., 2017), for every kind of action, with or without memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.config.schedule import scheduled
from ding_like.learning.distributions import distribution_for
from ding_like.learning.losses import Measured, actor_critic_loss, advantages_in
from ding_like.learning.policy import Policy
from ding_like.learning.stock_networks import actor_with_value
from ding_like.model.layers import Array
from ding_like.values.tree import Tree


class PPOPolicy(Policy):
    """The clipped surrogate loss, over several passes of each rollout."""

    name = "ppo"
    adam_eps = 1e-5

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = distribution_for(self.spaces)
        return {**self._actions.outputs, "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_value(self, encoder, self._actions.size)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        # `logp` is the acting policy's, so the ratio stays right when the collectors lag behind the learner.
        action, logp = self._actions.sample(out, noise)
        return {"action": action, "logp": logp}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self._actions.mode(out)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        learn = self.cfg.learn
        out = self.forward(batch)
        logp, entropy = self._actions.score(out, batch["action"])

        adv, log_ratio = advantages_in(batch, learn), logp - batch["logp"]
        ratio, clip = log_ratio.exp(), scheduled(learn.clip_ratio, progress)
        clipped = ratio.clamp(1 - clip, 1 + clip)
        policy_loss = -torch.minimum(ratio * adv, clipped * adv).mean()

        loss, measured = actor_critic_loss(policy_loss, out["value"], batch["ret"], entropy, learn)
        kl_plus_one = ratio - log_ratio
        if learn.max_kl is not None:
            # The clip only stops pushing. A row that other rows' steps have carried far off needs a pull back.
            loss = loss + (kl_plus_one - (1 + learn.max_kl)).relu().mean()
        return loss, {
            **measured,
            "approx_kl": kl_plus_one.mean() - 1,
            "clip_fraction": (clipped != ratio).float().mean(),
        }
