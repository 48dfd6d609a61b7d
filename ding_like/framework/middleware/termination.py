"""The step budget."""

import logging
from typing import Any

from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware

logger = logging.getLogger("ding_like")


@tag(Role.LEARNER, reads=["env_step"], writes=["finish"])
class termination_checker(BaseMiddleware):
    """Ends the run once `max_env_step` is reached, or without a collector `max_train_iter`."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        if self.clock != "env_step":
            tag(Role.LEARNER, [self.clock], ["finish"])(self)

    def __call__(self, ctx: Any) -> Any:
        # Check after the rest of the iteration, so that the last rollout is trained on wherever this is in the list.
        yield
        if self.now(ctx) >= self.budget:
            task.finish = True

    def on_run_resume(self, ctx: Any) -> None:
        if self.now(ctx) >= self.budget:
            logger.warning("The run has already reached max_%s. Raise that with --set to train on.", self.clock)
            task.finish = True
