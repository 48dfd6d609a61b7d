"""The gradient steps of one iteration, on-policy or from replay."""

import logging
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from easydict import EasyDict

from ding_like.config.schedule import Every, progress_of, scheduled
from ding_like.config.seeds import generator
from ding_like.data import ReplayBuffer
from ding_like.data.batches import count_rows, epochs, flatten_steps, in_rounds, sequences, to_device
from ding_like.data.lazy_batch import Batch, take_rows
from ding_like.data.replay.buffer import ring_of
from ding_like.data.replay.priorities import Priorities
from ding_like.data.replay.sampler import Sampler, has_own_sample
from ding_like.errors import ConfigError, PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.advantage import training_rows
from ding_like.framework.middleware.base import Stock
from ding_like.framework.parallel.transport.router import current_router
from ding_like.framework.scope import Scope, running_scope
from ding_like.learning import sizes
from ding_like.learning.data_parallel.members import Assistant, Leader
from ding_like.learning.learner import Learner, joined_measurements
from ding_like.learning.normalizer import is_normalizing
from ding_like.values.tensors import as_array
from ding_like.values.tree import Tree, map_leaves

logger = logging.getLogger("ding_like")

_WRITES = ["weights", "train_iter", "train_output"]
_FIT_EVERY, _ROWS_TO_FIT = 1024, 512
"""The env steps between two fits of the scalers, and the rows that each takes from a replay."""


class Trainer(Stock):
    """Takes a gradient step on each of `batches(ctx)`, and publishes the weights. `reads` are the fields that it needs.

    It also keeps the input statistics up to date, logs the losses, and shares each minibatch among several learners.
    """

    def __init__(self, cfg: Any, policy: Learner, reads: Iterable[str] = ("trajectories",)) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        self.rng = generator(cfg.seed, "minibatches")
        self._log_is_due = Every(cfg.log.every)
        self._fitted_at = 0
        """The env step at which the stock encoder's scalers were last fitted."""
        tag(Role.LEARNER, ["env_step", *reads, *["trajectories"] * is_normalizing(cfg, policy.policy.spaces)], _WRITES)(
            self
        )

    def setup(self, ctx: Any) -> None:
        self._log_is_due = Every(self.cfg.log.every)
        sizes.check_rollout(self.cfg, self._learner.policy.spaces)
        for scaler in self._learner.scalers:
            if not scaler.is_fitted:
                scaler.show_zeros()
        ctx.weights = self._learner.snapshot()
        lead, router = running_scope.get(Scope()).lead, current_router()
        if lead and router and lead.plan.assistants and self._learner.team is None:
            for place, step in enumerate(lead.plan.steps):
                if step.fn is self:
                    self._learner.join(Leader(self._learner, router, [router.node_id, *lead.plan.assistants], place))

    def close(self) -> None:
        self._learner.join(None)

    def __call__(self, ctx: Any) -> None:
        if task.finish:
            return
        learner, fits = self._learner, self._scalers_are_due(ctx)
        if fits and not self._fitted_at and not all(scaler.is_fitted for scaler in learner.scalers):
            fits = not self._fit_scalers(ctx)
        if measured := self._train(ctx):
            ctx.train_output = measured
            ctx.train_iter += measured["loss"].shape[0]
        # After training, so that the loss saw the observations as the collectors did.
        if learner.normalizer.learns:
            learner.normalizer.update(map_leaves(as_array, self._tensors(ctx, "trajectories")))
        if fits:
            self._fit_scalers(ctx)
        if measured or learner.normalizer.learns:
            ctx.weights = learner.snapshot()
        if measured and self._log_is_due(ctx.env_step):
            means = torch.stack(list(measured.values())).mean(1).tolist()
            row = dict(zip(measured, means, strict=True)) | self._measure_data(ctx)
            task.log({f"learn/{name}": value for name, value in row.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state, "fitted_at": self._fitted_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self._fitted_at = state["rng"], state.get("fitted_at", 0)

    def _scalers_are_due(self, ctx: Any) -> bool:
        """Whether to refit the input scalers now. Fits are more frequent early on, when there is little data."""
        if not self._learner.scalers:
            return False
        return not self._fitted_at or ctx.env_step - self._fitted_at >= min(self._fitted_at / 4, _FIT_EVERY)

    def _fit_scalers(self, ctx: Any) -> bool:
        if (rows := self.rows_like_batches(ctx)) is not None:
            self._learner.fit_scalers(rows["obs"], max(ctx.env_step - self._fitted_at, 1))
            self._fitted_at = max(ctx.env_step, 1)
        return rows is not None

    def assist_learner(self, ticket: dict[str, Any]) -> None:
        """Extra learner nodes run this instead of the pipeline."""
        learner, router = self._learner, current_router()
        if "nodes" in ticket and router:
            learner.join(Assistant(learner, router, ticket["nodes"], ticket["assist"]))
        elif isinstance(learner.team, Assistant):
            learner.team.follow(ticket)

    def on_run_resume(self, ctx: Any) -> None:
        self._log_is_due(ctx.env_step)
        if earlier := task.lead.earlier_config:
            _report_stretched_schedules(EasyDict(earlier), self.cfg, ctx.env_step)

    def _train(self, ctx: Any) -> dict[str, torch.Tensor]:
        """What the iteration's gradient steps measured. It is empty if there were none."""
        batches = self.batches(ctx)
        return {} if batches is None else self._learner.update(batches, ctx.env_step)

    def batches(self, ctx: Any) -> Iterable[Batch] | None:
        """This iteration's minibatches, each a dict of tensors on the learner's device. None skips training."""
        raise NotImplementedError

    def _measure_data(self, ctx: Any) -> dict[str, float]:
        """What to log of the iteration's training data."""
        return {}

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        """The rows whose `obs` go into the input statistics: by default the rollout's. None while there are none."""
        rows = flatten_steps(self._tensors(ctx, "trajectories"))
        return take_rows(rows, rows["valid"].nonzero().squeeze(1)) if "valid" in rows else rows

    def on_run_end(self, ctx: Any) -> dict[str, Any]:
        return self._learner.facts()


class multistep_trainer(Trainer):
    """Makes `learn.epochs` shuffled passes over `ctx.train_data`, in minibatches of `learn.batch_size`."""

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg, policy, ["train_data"])
        if cfg.learn.recompute_advantage:
            tag(Role.LEARNER, ["env_step", "train_data", "trajectories"], _WRITES)(self)

    def setup(self, ctx: Any) -> None:
        super().setup(ctx)
        sizes.check_epochs(self.cfg)
        if not self._learner.policy.off_policy and (self.cfg.replay.nstep > 1 or self.cfg.replay.prioritized):
            logger.warning("replay.nstep and replay.prioritized have no effect, since this algorithm has no replay.")

    def batches(self, ctx: Any) -> Iterable[Batch] | None:
        if (data := self._valid_rows(ctx)) is None:
            return None
        learn = self.cfg.learn
        if learn.recompute_advantage:
            return self._reestimating(data, self._tensors(ctx, "trajectories"))
        return self._passes(data, learn.epochs)

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        return self._valid_rows(ctx)

    def _measure_data(self, ctx: Any) -> dict[str, float]:
        rows = self._valid_rows(ctx) or {}
        if not ("value" in self._learner.policy.outputs and rows.keys() >= {"value", "ret"}):
            return {}
        value, ret = rows["value"].numpy(force=True), rows["ret"].numpy(force=True)
        return {"explained_variance": float(1 - (ret - value).var() / spread)} if (spread := ret.var()) else {}

    def _valid_rows(self, ctx: Any) -> Tree | None:
        data = self._tensors(ctx, "train_data")
        if (valid := data.pop("valid", None)) is not None:  # a user's own estimator has kept every row
            data = take_rows(data, valid.nonzero().squeeze(1))
        return data if count_rows(data) else None

    def _reestimating(self, data: Tree, rollout: Tree) -> Iterator[Batch]:
        """Yield each epoch's minibatches, recomputing the advantages with the updated critic between epochs."""
        for done in range(self.cfg.learn.epochs):
            if done:
                fresh = training_rows(self._learner, rollout)
                if count_rows(fresh) != count_rows(data) or _rewards_differ(fresh, data):
                    raise PipelineError(
                        "learn.recompute_advantage goes back to ctx.trajectories, but ctx.train_data has other rows or "
                        "rewards. Change them in ctx.trajectories, before gae_estimator, or switch it off."
                    )
                data = data | {name: fresh[name] for name in ("value", "adv", "ret")}
            yield from self._passes(data, 1)

    def _passes(self, data: Tree, count: int) -> Iterable[Batch]:
        learn, device = self.cfg.learn, self._learner.device
        if self._learner.policy.memory is None:
            usual = self.cfg.collect.n_sample
            size = learn.batch_size or max(usual, count_rows(data))
            return epochs(to_device(data, device), size, count, self.rng, device, usual)
        if missing := [name for name in ("state", "first", "env") if name not in data]:
            raise PipelineError(f"a recurrent model trains on sequences, for which ctx.train_data lacks {missing}")
        return sequences(data, learn.batch_size or sys.maxsize, learn.sequence_length, count, self.rng, device)


class OffPolicyLearner(Trainer):
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions."""

    def __init__(self, cfg: Any, policy: Learner, buffer: ReplayBuffer) -> None:
        super().__init__(cfg, policy, [])
        self._buffer = self._expect(buffer, ReplayBuffer, "a ReplayBuffer")
        self.holds = [buffer]
        if cfg.replay.warmup > buffer.size:
            raise PipelineError(f"replay.warmup ({cfg.replay.warmup}) is above the buffer's size ({buffer.size})")
        if cfg.replay.prioritized and has_own_sample(buffer):
            raise PipelineError(
                "replay.prioritized chooses the rows itself, so it cannot use the buffer's own sample()"
            )

    def setup(self, ctx: Any) -> None:
        sizes.check_replay(self.cfg, self._learner.policy.spaces, self._buffer.size)
        super().setup(ctx)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (self._priorities.state_dict() if self._priorities else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._priorities and "priorities" in state:
            self._priorities.load_state_dict(state)

    def batches(self, ctx: Any) -> Iterable[Batch] | None:
        learn = self.cfg.learn
        return self._sampler.batches(learn.batch_size, learn.updates, self.rng) if self._is_warm(ctx) else None

    def _train(self, ctx: Any) -> dict[str, torch.Tensor]:
        if self._priorities is None or not self._is_warm(ctx):
            return super()._train(ctx)
        rounds = in_rounds(self.cfg.learn.updates, self.cfg.learn.batch_size)
        return joined_measurements([self._train_by_priority(self._priorities, count, ctx.env_step) for count in rounds])

    def _train_by_priority(self, priorities: Priorities, count: int, env_step: int) -> dict[str, torch.Tensor]:
        beta = scheduled(self.cfg.replay.beta, progress_of(self.cfg, env_step))
        drawn, importance = priorities.draw(ring_of(self._buffer), self.cfg.learn.batch_size, count, beta, self.rng)
        measured = self._learner.update(self._sampler.weighted(drawn, importance), env_step)
        if (errors := measured.pop("td_error", None)) is None or errors.shape != drawn.shape:
            raise ConfigError(
                f"replay.prioritized needs each row's error, but {type(self._learner.policy).__name__} gives none. "
                "Have its loss weight the rows by batch['importance'], and return `td_error` [B] with its scalars."
            )
        priorities.update(drawn, errors.numpy(force=True), self.cfg.replay.alpha)
        return measured

    def _is_warm(self, ctx: Any) -> bool:
        warmup = max(self.cfg.replay.warmup, 1)
        if not self._buffer and ctx.env_step > warmup + self.cfg.collect.n_sample * self.cfg.replay.nstep:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        return len(self._buffer) >= warmup

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        if not self._is_warm(ctx):
            return None
        # A subclass's `sample` may record what it returned, so call it only if the subclass also stores the rows.
        sample = partial(ReplayBuffer.sample, self._buffer) if self._buffer.held else self._buffer.sample
        return sample(_ROWS_TO_FIT, generator(self.cfg.seed, "scaling", ctx.env_step))

    @cached_property
    def _priorities(self) -> Priorities | None:
        return Priorities(self._buffer.size) if self.cfg.replay.prioritized else None

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._buffer, self._learner.device, self.cfg.replay.on_device)


def _report_stretched_schedules(earlier: Any, cfg: Any, env_step: int) -> None:
    changes = []
    for name, schedule in cfg.learn.items():
        if isinstance(schedule, dict | list) and earlier.learn.get(name) is not None:
            old, new = (scheduled(it.learn[name], progress_of(it, env_step)) for it in (earlier, cfg))
            changes += [f"learn.{name} goes from {old:.3g} to {new:.3g}"] * (old != new)
    if changes:
        logger.warning("Under the new settings, %s.", ", and ".join(changes))


def _rewards_differ(fresh: Tree, data: Tree) -> bool:
    """Whether the rewards differ. Only CPU tensors are compared, since the update loop reads nothing from a GPU."""
    given: torch.Tensor | None = data.get("reward")
    return given is not None and given.is_cpu and fresh["reward"].is_cpu and not given.equal(fresh["reward"])
