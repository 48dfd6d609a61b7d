"""The gradient steps of one iteration, on-policy or from replay."""

import logging
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from ding_like.config import generator, progress_of, scheduled
from ding_like.data import EpisodeSampler, ReplayBuffer, Sampler, count_rows, epochs, sequences, to_device, valid_rows
from ding_like.envs import EnvBatch, GoalEnv
from ding_like.errors import PipelineError
from ding_like.framework import task
from ding_like.framework.middleware.base_trainer import Trainer
from ding_like.learning import Learner, Tree, training_rows

logger = logging.getLogger("ding_like")

_ROWS_FOR_STATISTICS = 512


class multistep_trainer(Trainer):
    """Makes `learn.epochs` shuffled passes over `ctx.train_data`, in minibatches of `learn.batch_size`."""

    def __init__(self, cfg: Any, policy: Learner) -> None:
        rereads = getattr(getattr(cfg, "learn", None), "recompute_advantage", False)  # the base class checks `cfg`
        super().__init__(cfg, policy, ["train_data", *["trajectories"] * rereads])

    def setup(self, ctx: Any) -> None:
        super().setup(ctx)
        replay = self.cfg.replay
        if not self.learner.policy.off_policy and (replay.nstep > 1 or replay.prioritized or replay.hindsight):
            logger.warning("The keys of `replay` have no effect, since this algorithm has no replay.")

    def batches(self, ctx: Any) -> Iterable[Any] | None:
        if (data := self._valid_rows(ctx)) is None:
            return None
        learn = self.cfg.learn
        if learn.recompute_advantage:
            return self._reestimating(data, self.read_tensors(ctx, "trajectories"))
        return self._passes(data, learn.epochs)

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        return self._valid_rows(ctx)

    def measure_data(self, ctx: Any) -> dict[str, float]:
        rows = self._valid_rows(ctx) or {}
        if not (self.learner.policy.value_output in self.learner.policy.outputs and rows.keys() >= {"value", "ret"}):
            return {}
        value, ret = rows["value"].numpy(force=True), rows["ret"].numpy(force=True)
        return {"explained_variance": float(1 - (ret - value).var() / spread)} if (spread := ret.var()) else {}

    def _valid_rows(self, ctx: Any) -> Tree | None:
        data = valid_rows(self.read_tensors(ctx, "train_data"))  # a user's own estimator may have kept every row
        return data if count_rows(data) else None

    def _reestimating(self, data: Tree, rollout: Tree) -> Iterator[Any]:
        """Yield each epoch's minibatches, recomputing the advantages with the updated critic between epochs."""
        for done in range(self.cfg.learn.epochs):
            if done:
                fresh = training_rows(self.learner, rollout)
                if count_rows(fresh) != count_rows(data) or _rewards_differ(fresh, data):
                    raise PipelineError(
                        "learn.recompute_advantage goes back to ctx.trajectories, but ctx.train_data has other rows or "
                        "rewards. Change them in ctx.trajectories, before gae_estimator, or switch it off."
                    )
                data = data | {name: fresh[name] for name in ("value", "adv", "ret")}
            yield from self._passes(data, 1)

    def _passes(self, data: Tree, count: int) -> Iterable[Any]:
        learn, device = self.cfg.learn, self.learner.device
        if self.learner.policy.memory is None:
            usual = self.cfg.collect.n_sample
            size = learn.batch_size or max(usual, count_rows(data))
            varies = self.learner.policy.spaces.members  # agents wait and leave, so their rows have no usual count
            return epochs(to_device(data, device), size, count, self.rng, device, None if varies else usual)
        if missing := [name for name in ("state", "first", "env") if name not in data]:
            raise PipelineError(f"a recurrent model trains on sequences, for which ctx.train_data lacks {missing}")
        return sequences(data, learn.batch_size or sys.maxsize, learn.sequence_length, count, self.rng, device)


class OffPolicyLearner(Trainer):
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions."""

    def __init__(self, cfg: Any, policy: Learner, buffer: ReplayBuffer, sampler: Sampler | None = None) -> None:
        super().__init__(cfg, policy, [])
        self._buffer = self.expect(buffer, ReplayBuffer, "a ReplayBuffer")
        self.holds = [buffer]
        if cfg.replay.warmup > buffer.size:
            raise PipelineError(f"replay.warmup ({cfg.replay.warmup}) is above the buffer's size ({buffer.size})")
        algorithm = self.learner.policy
        self._goal_env = GoalEnv(algorithm.spaces) if cfg.replay.hindsight and sampler is None else None
        if sampler is None:
            needs_order = algorithm.memory or self._goal_env
            sampler = (
                EpisodeSampler(cfg, buffer, bool(algorithm.memory), self._goal_env)
                if needs_order
                else Sampler(cfg, buffer)
            )
        elif cfg.replay.hindsight and not isinstance(sampler, EpisodeSampler):
            raise PipelineError("replay.hindsight needs an EpisodeSampler, but OffPolicyLearner got another sampler")
        self._sampler = self.expect(sampler, Sampler, "a Sampler")

    def setup(self, ctx: Any) -> None:
        super().setup(ctx)
        if self._goal_env:
            if not (envs := sorted(task.lead.held(EnvBatch), key=lambda it: it.name != "collector")):
                raise PipelineError("replay.hindsight asks an env for rewards, but no middleware holds make_envs' envs")
            self._goal_env.open(envs[0].make_one())

    def close(self) -> None:
        if self._goal_env:
            self._goal_env.close()
        super().close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._sampler.load_state_dict(state)

    def batches(self, ctx: Any) -> Iterable[Any] | None:
        if not self._is_warm(ctx):
            return None
        return self._sampler.batches(self.cfg.learn.batch_size, self.cfg.learn.updates, self.rng, self.learner.device)

    def train(self, ctx: Any) -> dict[str, torch.Tensor]:
        learn, replay = self.cfg.learn, self.cfg.replay
        if not (replay.prioritized and self._is_warm(ctx)):
            return super().train(ctx)
        update = partial(self.learner.update, env_step=ctx.env_step)
        beta = scheduled(replay.beta, progress_of(self.cfg, ctx.env_step))
        return self._sampler.train_by_priority(
            update, learn.batch_size, learn.updates, self.rng, self.learner.device, beta
        )

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        if not self._is_warm(ctx):
            return None
        return self._sampler.peek(_ROWS_FOR_STATISTICS, generator(self.cfg.seed, "scaling", ctx.env_step))

    def _is_warm(self, ctx: Any) -> bool:
        warmup = max(self.cfg.replay.warmup, 1)
        is_fed = self._buffer or self._buffer.has_pusher
        if not is_fed and ctx.env_step > warmup + self.cfg.collect.n_sample * self.cfg.replay.nstep:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        return len(self._buffer) >= warmup


def _rewards_differ(fresh: Tree, data: Tree) -> bool:
    """Whether the rewards differ. Only CPU tensors are compared, since the update loop reads nothing from a GPU."""
    given: torch.Tensor | None = data.get("reward")
    return given is not None and given.is_cpu and fresh["reward"].is_cpu and not given.equal(fresh["reward"])
