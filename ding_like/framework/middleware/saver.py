"""Decides when to save."""

import math
import time
from typing import Any

from ding_like.config import Every
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.framework.middleware.checkpoints import Checkpoints
from ding_like.framework.middleware.set_up_first import SetUpFirst
from ding_like.policy import Policies, Policy

_ONE_OR_SEVERAL: Any = Policy | Policies


@tag(Role.LEARNER, reads=["env_step", "train_iter"])
class CkptSaver(BaseMiddleware):
    """Saves `latest` as often as `checkpoint` says and at the end, and `best` when an evaluation sets a record."""

    _lead: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Policy | Policies) -> None:
        super().__init__(cfg)
        self._policy: Policy | Policies = self.expect(policy, _ONE_OR_SEVERAL, "the policy itself")
        self._checkpoints = Checkpoints(policy)
        self._is_due, self._due_at = Every(cfg.checkpoint.every), math.inf
        if self.clock != "env_step":
            tag(Role.LEARNER, [self.clock])(self)

    def setup(self, ctx: Any) -> None:
        self._lead = task.lead
        self._checkpoints.open()
        self._restart_timer()

    def __call__(self, ctx: Any) -> None:
        assert self._lead  # raises if `setup` has not run
        self._checkpoints.check()

    def close(self) -> None:
        self._checkpoints.close()

    def on_iteration_end(self, ctx: Any) -> None:
        """Save if due. This hook makes a checkpoint hold a whole iteration, wherever the saver is in the pipeline."""
        if (loss := getattr(ctx, "held_out_loss", None)) is not None:
            self._checkpoints.save_if_best(vars(ctx), {"eval_output": {"rating": -loss}})
        if self._is_due(self.now(ctx)):
            self._lead.settle()
            self._save(ctx)
        elif self._checkpoints.is_outdated or time.monotonic() >= self._due_at:
            # No reply is taken early here, since timing must not change the result.
            self._save(ctx)

    def on_section_reply(self, sent: dict[str, Any], written: dict[str, Any]) -> None:
        self._checkpoints.save_if_best(sent, written)

    def on_run_end(self, ctx: Any) -> dict[str, Any]:
        self._save(ctx)
        self._checkpoints.close()
        return self._policy.learn_mode.facts()

    def restore_run(self, ctx: Any) -> Any:
        return self._checkpoints.restore(ctx)

    def on_run_resume(self, ctx: Any) -> None:
        self._is_due(self.now(ctx))

    def _save(self, ctx: Any) -> None:
        self._checkpoints.save_latest(ctx)
        self._restart_timer()

    def _restart_timer(self) -> None:
        self._due_at = time.monotonic() + (self.cfg.checkpoint.every_s or math.inf)
