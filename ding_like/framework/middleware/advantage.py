"""Turns a rollout into on-policy training data."""

from typing import Any

import torch

from ding_like.data.batches import flatten_steps, to_device
from ding_like.data.table import take_rows
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag
from ding_like.framework.middleware.stock import Stock
from ding_like.policy.learner import Learner
from ding_like.policy.returns import gae
from ding_like.tensors import to_tree


@tag(Role.LEARNER, reads=["trajectories"], writes=["train_data"])
class gae_estimator(Stock):
    """Moves the rollout to the learner's device, adds `value`, `adv` and `ret`, and keeps its valid rows, flat."""

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        if "value" not in policy.policy.outputs:
            raise PipelineError(
                f"gae_estimator needs a policy with a critic, and {type(policy.policy).__name__} has none"
            )

    def __call__(self, ctx: Any) -> None:
        learner, learn, rollout = self._learner, self.cfg.learn, self._tensors(ctx, "trajectories")
        steps, envs = rollout["reward"].shape
        # Elsewhere a step's next observation is the next step's own, whose value is computed anyway.
        cut = rollout["truncated"].clone()
        cut[-1] = True
        rows = cut.flatten().nonzero().squeeze(1)

        data = flatten_steps(rollout)
        data.pop("next_action_mask", None)
        staged = {"data": data, "rows": rows, "final_obs": take_rows(data.pop("next_obs"), rows)}
        if (valid := data.pop("valid", None)) is not None and not valid.all():
            staged["kept"] = valid.nonzero().squeeze(1)
        moved = to_device(staged, learner.device)
        data, rows = moved["data"], moved["rows"]
        value, state = learner.value_and_state(data)
        goes_on = torch.zeros_like(rows, dtype=torch.bool)
        final, _ = learner.value_and_state(
            {"obs": moved["final_obs"], "state": take_rows(state, rows), "first": goes_on}
        )
        next_value = value.roll(-envs).index_copy_(0, rows, final)

        columns = learner.normalizer.reward(data["reward"]), value, next_value, data["terminated"], data["truncated"]
        reward, now, then, terminated, truncated = (column.view(steps, envs) for column in columns)
        adv = gae(reward, now, then, terminated, truncated, learn.discount, learn.gae_lambda).flatten()
        data = {**data, "value": value, "adv": adv, "ret": adv + value}
        if "kept" in moved:
            data = take_rows(data, moved["kept"])
        if learner.policy.memory is not None:  # it stays on the host, where the sequences are chosen
            data["env"] = staged.get("kept", torch.arange(steps * envs)) % envs
        ctx.train_data = to_tree(data)
