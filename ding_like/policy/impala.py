"""IMPALA (Espeholt et al., 2018): an actor-critic whose collectors run ahead, with V-trace to correct for that."""

from typing import Any

from torch import Tensor

from ding_like.learning.returns import by_step, vtrace
from ding_like.model.layers import Array
from ding_like.policy.a2c import A2CPolicy
from ding_like.values.tree import Tree


class IMPALAPolicy(A2CPolicy):
    """A2C's network, loss and RMSprop, on V-trace's advantages and targets."""

    name = config_from = "impala"
    rescores_actions = True

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        action, logp = self._actions.sample(out, noise)
        return {"action": action, "logp": logp}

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
