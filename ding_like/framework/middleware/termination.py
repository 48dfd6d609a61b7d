"""The step budget."""

import logging
from typing import Any

from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware

logger = logging.getLogger("ding_like")


@tag(Role.LEARNER, reads=["env_step"], writes=["finish"])
class termination_checker(BaseMiddleware):
    """Ends the run once `max_env_step` is reached."""

    def __call__(self, ctx: Any) -> Any:
        # Check after the rest of the iteration, so that the last rollout is trained on wherever this is in the list.
        yield
        if ctx.env_step >= self.cfg.max_env_step:
            task.finish = True

    def on_run_resume(self, ctx: Any) -> None:
        if ctx.env_step >= self.cfg.max_env_step:
            logger.warning("The run has already reached max_env_step. Raise that with --set to train on.")
            task.finish = True
