"""Trains on recorded episodes, without a collector."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from statistics import fmean
from typing import Any

import torch

from ding_like.config import Every, generator, progress_of, scheduled
from ding_like.data import Dataset
from ding_like.errors import ConfigError, PipelineError
from ding_like.framework import OfflineRLContext, Role, tag, task
from ding_like.framework.middleware.base_trainer import Trainer
from ding_like.framework.middleware.trainers import open_goal_env
from ding_like.learning import Learner, Recorded

_ROWS_FOR_STATISTICS, _HELD_OUT_BATCHES = 16_384, 32


class OfflineLearner(Trainer):
    """Makes `learn.updates` gradient steps an iteration on `data`, until `max_train_iter`.

    With `holds_out`, it sets a share `eval.held_out` of the episodes aside, whose loss then chooses `best`.
    """

    learns_statistics = False

    def __init__(self, cfg: Any, policy: Learner, data: Dataset, holds_out: bool = False) -> None:
        super().__init__(cfg, policy, [])
        if cfg.max_train_iter is None or not policy.policy.off_policy:
            raise ConfigError("OfflineLearner needs max_train_iter in the config, and an algorithm with a replay")
        self._data = self.expect(data, Dataset, "a Dataset")
        self._share, self._is_due = cfg.eval.held_out * holds_out, Every(cfg.eval.every)
        tag(Role.LEARNER, ["train_iter"], ["weights", "train_iter", "train_output", "held_out_loss"])(self)

    def setup(self, ctx: Any) -> None:
        if not isinstance(ctx, OfflineRLContext):
            raise PipelineError("OfflineLearner counts gradient steps. Start with task.start(ctx=OfflineRLContext()).")
        cfg, learner, self._cleanup = self.cfg, self.learner, ExitStack()
        goal_env = self._cleanup.enter_context(closing(open_goal_env(learner))) if cfg.replay.hindsight else None
        self._recorded = Recorded(learner.policy, self._data, self._share, goal_env, learner.normalizer.update)
        sampler = self._recorded.sampler
        if learner.scalers:
            rows = sampler.peek(_ROWS_FOR_STATISTICS, generator(cfg.seed, "scaling"))
            learner.fit_scalers(rows["obs"], len(sampler.buffer))
        super().setup(ctx)

    def close(self) -> None:
        self._cleanup.close()
        super().close()

    def __call__(self, ctx: Any) -> None:
        super().__call__(ctx)
        sampler, size = self._recorded.held_out_sampler, self.cfg.learn.batch_size
        if sampler and (self._is_due(ctx.train_iter) or ctx.train_iter >= self.budget):
            batches = sampler.batches(
                size, _HELD_OUT_BATCHES, generator(self.cfg.seed, "held out"), self.learner.device
            )
            ctx.held_out_loss = fmean(map(self.learner.policy_loss, batches))
            task.log({"eval/loss": ctx.held_out_loss})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"data": self._recorded.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._recorded.load_state_dict(state["data"])

    def on_run_resume(self, ctx: Any) -> None:
        super().on_run_resume(ctx)
        self._is_due(ctx.train_iter)

    def batches(self, ctx: Any) -> Iterable[Any]:
        return self._recorded.sampler.batches(*self._sizes(ctx), self.rng, self.learner.device)

    def train(self, ctx: Any) -> dict[str, torch.Tensor]:
        if not self.cfg.replay.prioritized:
            return super().train(ctx)
        update = partial(self.learner.update, env_step=ctx.train_iter)
        beta = scheduled(self.cfg.replay.beta, progress_of(self.cfg, ctx.train_iter))
        return self._recorded.sampler.train_by_priority(update, *self._sizes(ctx), self.rng, self.learner.device, beta)

    def _sizes(self, ctx: Any) -> tuple[int, int]:
        return self.cfg.learn.batch_size, max(min(self.cfg.learn.updates, self.budget - ctx.train_iter), 1)
