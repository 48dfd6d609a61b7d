"""IMPALA (Espeholt et al., 2018): an actor-critic whose collectors run ahead, with V-trace to correct for that."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from ding_like.model.layers import Array
from ding_like.policy.base import Policy
from ding_like.policy.building import actor_with_value
from ding_like.policy.distributions import distribution_for
from ding_like.policy.losses import Measured, actor_critic_loss, advantages_in
from ding_like.policy.returns import by_step, vtrace
from ding_like.tree import Tree


class IMPALAPolicy(Policy):
    name = config_from = "impala"
    rescores_actions = True
    adam_betas, adam_eps = (0.0, 0.99), 1e-5  # RMSprop, as in the paper: momentum would add to the lag

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = distribution_for(self.spaces)
        return {**self._actions.outputs, "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_value(self, encoder, self._actions.size)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        action, logp = self._actions.sample(out, noise)
        return {"action": action, "logp": logp}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self._actions.mode(out)

    def estimate_advantages(self, steps: Tree, envs: int) -> tuple[Tensor, Tensor]:
        learn = self.cfg.learn
        ratio = (self._actions.score(steps, steps["action"])[0] - steps["logp"]).exp()
        adv, ret = vtrace(
            **by_step(steps, envs),
            ratio=ratio.view(-1, envs),
            discount=learn.discount,
            gae_lambda=learn.gae_lambda,
            rho_clip=learn.rho_clip,
            trace_clip=learn.trace_clip,
        )
        return adv.flatten(), ret.flatten()

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        out = self.forward(batch)
        logp, entropy = self._actions.score(out, batch["action"])
        policy_loss = -(advantages_in(batch, self.cfg.learn) * logp).mean()
        return actor_critic_loss(policy_loss, out["value"], batch["ret"], entropy, self.cfg.learn)
