"""The gradient steps of one iteration, on-policy or from replay."""

import logging
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch

from ding_like.config.schedule import Every, progress_of, scheduled
from ding_like.config.seeds import generator
from ding_like.data import ReplayBuffer
from ding_like.data.batches import count_rows, epochs, sequences, to_device
from ding_like.data.priorities import Priorities
from ding_like.data.replay import ring_of
from ding_like.data.sampler import Sampler, has_own_sample
from ding_like.data.table import Batch, take_rows
from ding_like.errors import ConfigError, PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.advantage import training_rows
from ding_like.framework.middleware.stock import Stock
from ding_like.framework.parallel.router import current_router
from ding_like.framework.scope import Scope, running_scope
from ding_like.policy.learner import Learner
from ding_like.policy.team.members import Assistant, Leader
from ding_like.tree import Tree

logger = logging.getLogger("ding_like")

_WRITES = ["weights", "train_iter", "train_output"]


class _Trainer(Stock):
    def __init__(self, cfg: Any, policy: Learner, reads: list[str]) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        self._rng = generator(cfg.seed, "minibatches")
        self._log_is_due = Every(cfg.log.every)
        tag(Role.LEARNER, ["env_step", *reads, *["trajectories"] * bool(cfg.env.normalize)], _WRITES)(self)

    def setup(self, ctx: Any) -> None:
        self._log_is_due = Every(self.cfg.log.every)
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
        learner, batches = self._learner, self._batches(ctx)
        if batches is not None:
            ctx.train_output = measured = self._train(batches, ctx.env_step)
            ctx.train_iter += measured["loss"].shape[0]
        # After training, so that the loss saw the observations as the collectors did.
        if learner.normalizer.learns:
            learner.observe(self._tensors(ctx, "trajectories"))
        if batches is not None or learner.normalizer.learns:
            ctx.weights = learner.snapshot()
        if batches is not None and self._log_is_due(ctx.env_step):
            means = torch.stack(list(measured.values())).mean(1).tolist()
            task.log({f"learn/{name}": mean for name, mean in zip(measured, means, strict=True)})

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def _assist(self, ticket: dict[str, Any]) -> None:
        """On a further learner, in place of all else."""
        learner, router = self._learner, current_router()
        if "nodes" in ticket and router:
            learner.join(Assistant(learner, router, ticket["nodes"], ticket["assist"]))
        elif isinstance(learner.team, Assistant):
            learner.team.follow(ticket)

    def _on_resume(self, ctx: Any) -> None:
        self._log_is_due(ctx.env_step)

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        raise NotImplementedError

    def _train(self, batches: Iterable[Batch], env_step: int) -> dict[str, torch.Tensor]:
        return self._learner.update(batches, env_step)

    def _on_end(self, ctx: Any) -> dict[str, Any]:
        return self._learner.facts()


class multistep_trainer(_Trainer):
    """Makes `learn.epochs` shuffled passes over `ctx.train_data`, in minibatches of `learn.batch_size`."""

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg, policy, ["train_data"])
        if cfg.learn.recompute_advantage:
            tag(Role.LEARNER, ["env_step", "train_data", "trajectories"], _WRITES)(self)

    def setup(self, ctx: Any) -> None:
        super().setup(ctx)
        if not self._learner.policy.off_policy and (self.cfg.replay.nstep > 1 or self.cfg.replay.prioritized):
            logger.warning("replay.nstep and replay.prioritized have no effect, since this algorithm has no replay.")

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        learn, data = self.cfg.learn, self._tensors(ctx, "train_data")
        if (valid := data.pop("valid", None)) is not None:  # a user's own estimator has kept every row
            data = take_rows(data, valid.nonzero().squeeze(1))
        if not count_rows(data):
            return None
        if learn.recompute_advantage:
            return self._reestimating(data, self._tensors(ctx, "trajectories"))
        return self._passes(data, learn.epochs)

    def _reestimating(self, data: Tree, rollout: Tree) -> Iterator[Batch]:
        """Each later pass asks the critic as the passes before have left it."""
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
            return epochs(to_device(data, device), size, count, self._rng, device, usual)
        if missing := [name for name in ("state", "first", "env") if name not in data]:
            raise PipelineError(f"a recurrent model trains on sequences, for which ctx.train_data lacks {missing}")
        return sequences(data, learn.batch_size or sys.maxsize, learn.sequence_length, count, self._rng, device)


class OffPolicyLearner(_Trainer):
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions."""

    def __init__(self, cfg: Any, policy: Learner, buffer: ReplayBuffer) -> None:
        super().__init__(cfg, policy, [])
        self._buffer = self._expect(buffer, ReplayBuffer, "a ReplayBuffer")
        if cfg.replay.warmup > buffer.size:
            raise PipelineError(f"replay.warmup ({cfg.replay.warmup}) is above the buffer's size ({buffer.size})")
        if cfg.replay.prioritized and has_own_sample(buffer):
            raise PipelineError(
                "replay.prioritized chooses the rows itself, so it cannot use the buffer's own sample()"
            )
        self._priorities = Priorities(buffer.size) if cfg.replay.prioritized else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (self._priorities.state_dict() if self._priorities else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._priorities and "priorities" in state:
            self._priorities.load_state_dict(state)

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        warmup = max(self.cfg.replay.warmup, 1)
        if not self._buffer and ctx.env_step > warmup + self.cfg.collect.n_sample * self.cfg.replay.nstep:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        if len(self._buffer) < warmup:
            return None
        size, count = self.cfg.learn.batch_size, self.cfg.learn.updates
        if self._priorities is None:
            return self._sampler.batches(size, count, self._rng)
        beta = scheduled(self.cfg.replay.beta, progress_of(self.cfg, ctx.env_step))
        self._drawn, importance = self._priorities.draw(ring_of(self._buffer), size, count, beta, self._rng)
        return self._sampler.weighted(self._drawn, importance)

    def _train(self, batches: Iterable[Batch], env_step: int) -> dict[str, torch.Tensor]:
        measured = super()._train(batches, env_step)
        if self._priorities is not None:
            if (errors := measured.pop("td_error", None)) is None or errors.shape != self._drawn.shape:
                raise ConfigError(
                    f"replay.prioritized needs each row's error, but {type(self._learner.policy).__name__} gives none. "
                    "Have its loss weight the rows by batch['importance'], and return `td_error` [B] with its scalars."
                )
            self._priorities.update(self._drawn, errors.numpy(force=True), self.cfg.replay.alpha)
        return measured

    def _replay(self) -> ReplayBuffer:
        return self._buffer

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._buffer, self._learner.device, self.cfg.replay.on_device)


def _rewards_differ(fresh: Tree, data: Tree) -> bool:
    """Only on the CPU, since the update loop reads nothing back from a GPU."""
    given: torch.Tensor | None = data.get("reward")
    return given is not None and given.is_cpu and fresh["reward"].is_cpu and not given.equal(fresh["reward"])
