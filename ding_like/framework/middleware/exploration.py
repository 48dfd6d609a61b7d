"""The epsilon schedule."""

from typing import Any

from easydict import EasyDict

from ding_like.config import scheduled
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware


@tag(Role.LEARNER, reads=["env_step"], writes=["collect_kwargs"])
class eps_greedy_handler(BaseMiddleware):
    """Lowers `eps` from `collect.eps.start` to `end` over the first `fraction` of `max_env_step`."""

    _ceiling = 1.0

    def setup(self, ctx: Any) -> None:
        self.expect_one_policy(ctx)

    def __call__(self, ctx: Any) -> None:
        ctx.collect_kwargs["eps"] = min(_eps_at(self.cfg, ctx.env_step), self._ceiling)

    def on_run_resume(self, ctx: Any) -> None:
        """Keep `eps` from rising when a higher `max_env_step` stretches the schedule, unless `collect.eps` changed."""
        earlier, eps = task.lead.earlier_config, self.cfg.collect.eps
        if earlier and earlier["collect"]["eps"] == eps and eps.start > eps.end:
            self._ceiling = min(_eps_at(EasyDict(earlier), ctx.env_step), getattr(ctx, "eps_ceiling", 1.0))
        ctx.eps_ceiling = self._ceiling
        ctx.keep("eps_ceiling")  # for the next resume


def _eps_at(cfg: Any, env_step: int) -> float:
    steps = cfg.collect.eps.fraction * cfg.max_env_step
    return float(scheduled(cfg.collect.eps, env_step / steps if env_step < steps else 1.0))
