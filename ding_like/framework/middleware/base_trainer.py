"""The base class of the trainers."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from easydict import EasyDict

from ding_like.config.schedule import Every, progress_of, scheduled
from ding_like.config.seeds import generator
from ding_like.data import ReplayBuffer
from ding_like.data.batches import flatten_steps, valid_rows
from ding_like.data.lazy_batch import Batch
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.framework.parallel.transport.router import current_router
from ding_like.framework.scope import Scope, running_scope
from ding_like.learning import sizes
from ding_like.learning.data_parallel.members import Assistant, Leader
from ding_like.learning.learner import Learner
from ding_like.learning.normalizer import is_normalizing
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

_WRITES = ["weights", "train_iter", "train_output"]
_FIT_EVERY = 1024
"""The env steps between two fits of the scalers."""


class Trainer(BaseMiddleware):
    """Takes a gradient step on each of `batches(ctx)`, and publishes the weights. `reads` are the fields that it needs.

    It also keeps the input statistics up to date, logs the losses, and shares each minibatch among several learners.
    """

    learns_statistics = True
    """False in a trainer that sets the input statistics itself."""

    def __init__(self, cfg: Any, policy: Learner, reads: Iterable[str] = ("trajectories",)) -> None:
        super().__init__(cfg)
        self.learner = self.expect(policy, Learner, "policy.learn_mode")
        self.rng = generator(cfg.seed, "minibatches")
        self._log_is_due = Every(cfg.log.every)
        self._fitted_at = 0
        """The env step at which the stock encoder's scalers were last fitted."""
        for_statistics = ["trajectories"] * (self.learns_statistics and is_normalizing(cfg, policy.policy.spaces))
        tag(Role.LEARNER, [self.clock, *reads, *for_statistics], _WRITES)(self)

    def setup(self, ctx: Any) -> None:
        self.expect_one_policy(ctx)
        self._log_is_due = Every(self.cfg.log.every)
        replays = [it.size for it in getattr(self, "holds", ()) if isinstance(it, ReplayBuffer)]
        sizes.check_training(self.cfg, self.learner.policy.spaces, replays)
        for scaler in self.learner.scalers:
            if not scaler.is_fitted:
                scaler.show_zeros()
        ctx.weights = self.learner.snapshot()
        lead, router = running_scope.get(Scope()).lead, current_router()
        if lead and router and lead.plan.assistants and self.learner.team is None:
            for place, step in enumerate(lead.plan.steps):
                if getattr(step.fn, "middleware", step.fn) is self:
                    self.learner.join(Leader(self.learner, router, [router.node_id, *lead.plan.assistants], place))

    def close(self) -> None:
        self.learner.join(None)

    def __call__(self, ctx: Any) -> None:
        if task.finish:
            return
        learner, fits = self.learner, self._scalers_are_due(ctx)
        if fits and not self._fitted_at and not all(scaler.is_fitted for scaler in learner.scalers):
            fits = not self._fit_scalers(ctx)
        if measured := self.train(ctx):
            ctx.train_output = measured
            ctx.train_iter += measured["loss"].shape[0]
        # After training, so that the loss saw the observations as the collectors did.
        if observes := self.learns_statistics and learner.normalizer.learns:
            learner.normalizer.update(self.read_tensors(ctx, "trajectories"))
        if fits:
            self._fit_scalers(ctx)
        if measured or observes:
            ctx.weights = learner.snapshot()
        if measured and self._log_is_due(self.now(ctx)):
            means = torch.stack(list(measured.values())).mean(1).tolist()
            row = dict(zip(measured, means, strict=True)) | self.measure_data(ctx)
            task.log({f"learn/{name}": value for name, value in row.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state, "fitted_at": self._fitted_at, "logged_at": self._log_is_due.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self._fitted_at = state["rng"], state.get("fitted_at", 0)
        self._log_is_due(state.get("logged_at", 0))

    def _scalers_are_due(self, ctx: Any) -> bool:
        """Whether to refit the input scalers now. Fits are more frequent early on, when there is little data."""
        if not (self.learns_statistics and self.learner.scalers):
            return False
        return not self._fitted_at or self.now(ctx) - self._fitted_at >= min(self._fitted_at / 4, _FIT_EVERY)

    def _fit_scalers(self, ctx: Any) -> bool:
        if (rows := self.rows_like_batches(ctx)) is not None:
            self.learner.fit_scalers(rows["obs"], max(self.now(ctx) - self._fitted_at, 1))
            self._fitted_at = max(self.now(ctx), 1)
        return rows is not None

    def assist_learner(self, ticket: dict[str, Any]) -> None:
        """Extra learner nodes run this instead of the pipeline."""
        learner, router = self.learner, current_router()
        if "nodes" in ticket and router:
            learner.join(Assistant(learner, router, ticket["nodes"], ticket["assist"]))
        elif isinstance(learner.team, Assistant):
            learner.team.follow(ticket)

    def on_run_resume(self, ctx: Any) -> None:
        if earlier := task.lead.earlier_config:
            _report_stretched_schedules(EasyDict(earlier), self.cfg, self.now(ctx))

    def train(self, ctx: Any) -> dict[str, torch.Tensor]:
        """Take the iteration's gradient steps, and return what they measured. That is empty if there were none."""
        batches = self.batches(ctx)
        return {} if batches is None else self.learner.update(batches, self.now(ctx))

    def batches(self, ctx: Any) -> Iterable[Batch] | None:
        """This iteration's minibatches, each a dict of tensors on the learner's device. None skips training."""
        raise NotImplementedError

    def measure_data(self, ctx: Any) -> dict[str, float]:
        """Further numbers to log about the iteration's training data."""
        return {}

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        """The rows whose `obs` go into the input statistics: by default the rollout's. None while there are none."""
        return valid_rows(flatten_steps(self.read_tensors(ctx, "trajectories")))

    def on_run_end(self, ctx: Any) -> dict[str, Any]:
        return self.learner.facts()


def _report_stretched_schedules(earlier: Any, cfg: Any, env_step: int) -> None:
    changes = []
    for name, schedule in cfg.learn.items():
        if isinstance(schedule, dict | list) and earlier.learn.get(name) is not None:
            old, new = (scheduled(it.learn[name], progress_of(it, env_step)) for it in (earlier, cfg))
            changes += [f"learn.{name} goes from {old:.3g} to {new:.3g}"] * (old != new)
    if changes:
        logger.warning("Under the new settings, %s.", ", and ".join(changes))
