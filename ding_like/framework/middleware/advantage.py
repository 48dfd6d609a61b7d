"""Estimates the advantages of each rollout."""

from typing import Any

from ding_like.data import to_tree
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.learning import Learner, training_rows


@tag(Role.LEARNER, reads=["trajectories"], writes=["train_data"])
class gae_estimator(BaseMiddleware):
    """Moves the rollout to the learner's device, adds `value`, `adv` and `ret`, and keeps its valid rows, flat.

    The estimate is the policy's: GAE, unless it has its own, as IMPALA has V-trace.
    """

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg)
        self._learner = self.expect(policy, Learner, "policy.learn_mode")
        if policy.policy.off_policy and policy.policy.value_output not in policy.policy.outputs:
            raise PipelineError(
                f"gae_estimator is for on-policy algorithms, and {type(policy.policy).__name__} learns from replay. "
                "Use data_pusher and OffPolicyLearner."
            )

    def setup(self, ctx: Any) -> None:
        self.expect_one_policy(ctx)

    def __call__(self, ctx: Any) -> None:
        ctx.train_data = to_tree(training_rows(self._learner, self.read_tensors(ctx, "trajectories")))
