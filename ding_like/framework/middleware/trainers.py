"""The gradient steps of one iteration, on-policy or from replay."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

import torch

from ding_like.config.schedule import Every
from ding_like.config.seeds import generator
from ding_like.data import ReplayBuffer
from ding_like.data.batches import count_rows, epochs, sequences, to_device
from ding_like.data.sampler import Sampler
from ding_like.data.table import Batch, take_rows
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.stock import Stock
from ding_like.policy.learner import Learner

_WRITES = ["weights", "train_iter", "train_output"]


class _Trainer(Stock):
    _reads: ClassVar[tuple[str, ...]]

    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        self._rng = generator(cfg.seed, "minibatches")
        self._log_is_due = Every(cfg.log.every)
        tag(Role.LEARNER, [*self._reads, *["trajectories"] * bool(cfg.env.normalize)], _WRITES)(self)

    def setup(self, ctx: Any) -> None:
        ctx.weights = self._learner.snapshot()

    def __call__(self, ctx: Any) -> None:
        if task.finish:
            return
        learner, batches = self._learner, self._batches(ctx)
        if batches is not None:
            ctx.train_output = measured = learner.update(batches, ctx.env_step)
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

    def _on_resume(self, ctx: Any) -> None:
        self._log_is_due(ctx.env_step)

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        raise NotImplementedError

    def _on_end(self, ctx: Any) -> dict[str, Any]:
        return self._learner.facts()


class multistep_trainer(_Trainer):
    """Makes `learn.epochs` shuffled passes over `ctx.train_data`, in minibatches of `learn.batch_size`."""

    _reads = ("train_data", "env_step")

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        learn, device, data = self.cfg.learn, self._learner.device, self._tensors(ctx, "train_data")
        if (valid := data.pop("valid", None)) is not None:  # a user's own estimator has kept every row
            data = take_rows(data, valid.nonzero().squeeze(1))
        if not count_rows(data):
            return None
        if self._learner.policy.memory is None:
            usual = self.cfg.collect.n_sample
            return epochs(to_device(data, device), learn.batch_size, learn.epochs, self._rng, device, usual)
        if missing := [name for name in ("state", "first", "env") if name not in data]:
            raise PipelineError(f"a recurrent model trains on sequences, for which ctx.train_data lacks {missing}")
        return sequences(data, learn.batch_size, learn.sequence_length, learn.epochs, self._rng, device)


class OffPolicyLearner(_Trainer):
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions."""

    _reads = ("env_step",)

    def __init__(self, cfg: Any, policy: Learner, buffer: ReplayBuffer) -> None:
        super().__init__(cfg, policy)
        self._buffer = self._expect(buffer, ReplayBuffer, "a ReplayBuffer")
        if cfg.replay.warmup > buffer.size:
            raise PipelineError(f"replay.warmup ({cfg.replay.warmup}) is above the buffer's size ({buffer.size})")

    def _batches(self, ctx: Any) -> Iterable[Batch] | None:
        warmup = max(self.cfg.replay.warmup, 1)
        if not self._buffer and ctx.env_step > warmup + self.cfg.collect.n_sample:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        if len(self._buffer) < warmup:
            return None
        return self._sampler.batches(self.cfg.learn.batch_size, self.cfg.learn.updates, self._rng)

    def _replay(self) -> ReplayBuffer:
        return self._buffer

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._buffer, self._learner.device, self.cfg.replay.on_device)
