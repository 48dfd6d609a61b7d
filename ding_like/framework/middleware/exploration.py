"""The epsilon schedule."""

from typing import Any

from ding_like.config.schedule import scheduled
from ding_like.framework import Role, tag
from ding_like.framework.middleware.stock import Stock


@tag(Role.LEARNER, reads=["env_step"], writes=["collect_kwargs"])
class eps_greedy_handler(Stock):
    """Lowers `eps` from `collect.eps.start` to `end` over the first `fraction` of `max_env_step`."""

    def __call__(self, ctx: Any) -> None:
        eps = self.cfg.collect.eps
        steps = eps.fraction * self.cfg.max_env_step
        ctx.collect_kwargs["eps"] = scheduled(eps, ctx.env_step / steps if ctx.env_step < steps else 1.0)
