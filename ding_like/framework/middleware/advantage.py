"""Turns a rollout into on-policy training data."""

from typing import Any

import torch

from ding_like.data.batches import flatten_steps, to_device
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag
from ding_like.framework.middleware.stock import Stock
from ding_like.policy.learner import Learner
from ding_like.policy.returns import gae
from ding_like.tensors import to_tree


@tag(Role.LEARNER, reads=["trajectories"], writes=["train_data"])
class gae_estimator(Stock):
    """Moves the rollout to the learner's device, adds `value`, `adv` and `ret`, and flattens it."""

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        if "value" not in policy.policy.outputs:
            raise PipelineError(
                f"gae_estimator needs a policy with a critic, and {type(policy.policy).__name__} has none"
            )

    def __call__(self, ctx: Any) -> None:
        rollout = self._tensors(ctx, "trajectories")
        steps, envs = rollout["reward"].shape
        # Elsewhere a step's next observation is the next step's own, whose value is computed anyway.
        cut = rollout["truncated"].clone()
        cut[-1] = True
        rows = cut.flatten().nonzero().squeeze(1)

        data = flatten_steps(rollout)
        final_obs = data.pop("next_obs")[rows]
        moved = to_device({"data": data, "final_obs": final_obs, "rows": rows}, self._learner.device)
        data = moved["data"]
        values = self._learner.value(torch.cat([data["obs"], moved["final_obs"]]))
        value = values[: steps * envs]
        next_value = value.roll(-envs).index_copy_(0, moved["rows"], values[steps * envs :])

        reward, terminated, truncated = (data[name].view(steps, envs) for name in ("reward", "terminated", "truncated"))
        learn = self.cfg.learn
        adv = gae(
            reward,
            value.view_as(reward),
            next_value.view_as(reward),
            terminated,
            truncated,
            learn.discount,
            learn.gae_lambda,
        ).flatten()
        ctx.train_data = to_tree({**data, "value": value, "adv": adv, "ret": adv + value})
