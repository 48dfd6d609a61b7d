"""The gradient steps of one iteration, on-policy or from replay."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ding_like.config.schedule import Every
from ding_like.config.seeds import generator
from ding_like.data import ReplayBuffer
from ding_like.data.batches import epochs, slices, to_device
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.stock import Stock
from ding_like.policy.learner import Learner
from ding_like.tree import Tree

_WRITES = ["weights", "train_iter", "train_output"]
_ROWS_AT_ONCE = 8192


class _Trainer(Stock):
    def __init__(self, cfg: Any, policy: Learner) -> None:
        super().__init__(cfg)
        self._learner = self._expect(policy, Learner, "policy.learn_mode")
        self._rng = generator(cfg.seed, "minibatches")
        self._log_is_due = Every(cfg.log.every)

    def setup(self, ctx: Any) -> None:
        ctx.weights = self._learner.snapshot()

    def _train(self, ctx: Any, batches: Iterable[Tree]) -> None:
        ctx.train_output = measured = self._learner.update(batches, ctx.env_step)
        ctx.train_iter += measured["loss"].shape[0]
        ctx.weights = self._learner.snapshot()
        if self._log_is_due(ctx.env_step):
            means = torch.stack(list(measured.values())).mean(1).tolist()
            task.log({f"learn/{name}": mean for name, mean in zip(measured, means, strict=True)})

    def _on_end(self, ctx: Any) -> dict[str, Any]:
        return self._learner.facts()


@tag(Role.LEARNER, reads=["train_data", "env_step"], writes=_WRITES)
class multistep_trainer(_Trainer):
    """Makes `learn.epochs` shuffled passes over `ctx.train_data`, in minibatches of `learn.batch_size`."""

    def __call__(self, ctx: Any) -> None:
        if not task.finish:
            learn, device = self.cfg.learn, self._learner.device
            data = to_device(self._tensors(ctx, "train_data"), device)
            self._train(ctx, epochs(data, learn.batch_size, learn.epochs, self._rng, device))


@tag(Role.LEARNER, reads=["env_step"], writes=_WRITES)
class OffPolicyLearner(_Trainer):
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions."""

    def __init__(self, cfg: Any, policy: Learner, buffer: ReplayBuffer) -> None:
        super().__init__(cfg, policy)
        self._buffer = self._expect(buffer, ReplayBuffer, "a ReplayBuffer")
        if cfg.replay.warmup > buffer.size:
            raise PipelineError(f"replay.warmup ({cfg.replay.warmup}) is above the buffer's size ({buffer.size})")

    def __call__(self, ctx: Any) -> None:
        warmup = max(self.cfg.replay.warmup, 1)
        if not self._buffer and ctx.env_step > warmup + self.cfg.collect.n_sample:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        if not task.finish and len(self._buffer) >= warmup:
            self._train(ctx, self._batches())

    def _batches(self) -> Iterator[Tree]:
        """Many minibatches are drawn, and moved to the device, as one."""
        size, updates = self.cfg.learn.batch_size, self.cfg.learn.updates
        at_once = max(_ROWS_AT_ONCE // size, 1)
        for done in range(0, updates, at_once):
            rows = self._buffer.sample(min(at_once, updates - done) * size, self._rng)
            yield from slices(to_device(rows, self._learner.device), size)
