"""The gradient steps of one iteration, on-policy or from replay."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ding_like.config import generator, progress_of, scheduled
from ding_like.data import (
    Dataset,
    EpisodeSampler,
    ReplayBuffer,
    Sampler,
    count_rows,
    epochs,
    sequences,
    to_device,
    valid_rows,
)
from ding_like.envs import EnvBatch, GoalEnv
from ding_like.errors import PipelineError
from ding_like.framework import task
from ding_like.framework.middleware.base_trainer import Trainer
from ding_like.learning import Learner, Recorded, Tree, training_rows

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
    """Makes `learn.updates` gradient steps an iteration, once the replay holds `replay.warmup` transitions.

    With `data`, or the config's, a share `replay.data_share` of each minibatch comes from that.
    """

    def __init__(
        self,
        cfg: Any,
        policy: Learner,
        buffer: ReplayBuffer,
        sampler: Sampler | None = None,
        data: Dataset | None = None,
    ) -> None:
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
        self._data = Dataset(cfg.data) if data is None and cfg.data else data
        self._recorded: Recorded | None = None

    def setup(self, ctx: Any) -> None:
        super().setup(ctx)
        if self._goal_env:
            open_goal_env(self.learner, self._goal_env)
        if self._data is not None:
            self._recorded = Recorded(self.learner.policy, self._data, rewards=self._goal_env)

    def close(self) -> None:
        if self._goal_env:
            self._goal_env.close()
        super().close()

    def state_dict(self) -> dict[str, Any]:
        recorded = {"data": self._recorded.state_dict()} if self._recorded else {}
        return super().state_dict() | self._sampler.state_dict() | recorded

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._sampler.load_state_dict(state)
        if self._recorded and "data" in state:
            self._recorded.load_state_dict(state["data"])
        elif "data" in state:
            raise PipelineError("the run that this resumes trained on data too. Give it the same again.")

    def batches(self, ctx: Any) -> Iterable[Any] | None:
        if not self._is_warm(ctx):
            return None
        batches = self._sampler.batches(self._own_rows, self.cfg.learn.updates, self.rng, self.learner.device)
        return self._with_data(batches, self.cfg.learn.updates)

    def train(self, ctx: Any) -> dict[str, torch.Tensor]:
        learn, replay = self.cfg.learn, self.cfg.replay
        if not (replay.prioritized and self._is_warm(ctx)):
            return super().train(ctx)

        def update(batches: Iterator[Any]) -> dict[str, torch.Tensor]:
            measured = self.learner.update(self._with_data(batches, learn.updates), ctx.env_step)
            per_draw = self._sampler.rows_per_draw
            own = max(self._own_rows // per_draw, 1) * per_draw
            return {name: it[:, :own] if name == "td_error" and self._recorded else it for name, it in measured.items()}

        beta = scheduled(replay.beta, progress_of(self.cfg, ctx.env_step))
        return self._sampler.train_by_priority(
            update, self._own_rows, learn.updates, self.rng, self.learner.device, beta
        )

    def rows_like_batches(self, ctx: Any) -> Tree | None:
        if not self._is_warm(ctx):
            return None
        return self._sampler.peek(_ROWS_FOR_STATISTICS, generator(self.cfg.seed, "scaling", ctx.env_step))

    @property
    def _own_rows(self) -> int:
        size: int = self.cfg.learn.batch_size
        return max(round(size * (1 - self.cfg.replay.data_share)), 1) if self._recorded else size

    def _with_data(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        if not self._recorded:
            return batches
        size = self.cfg.learn.batch_size - self._own_rows
        return self._recorded.added_to(batches, size, count, self.rng, self.learner.device)

    def _is_warm(self, ctx: Any) -> bool:
        warmup = max(self.cfg.replay.warmup, 1)
        is_fed = self._buffer or self._buffer.has_pusher
        if not is_fed and ctx.env_step > warmup + self.cfg.collect.n_sample * self.cfg.replay.nstep:
            raise PipelineError("the replay stays empty. Put data_pusher(cfg, buffer) before OffPolicyLearner.")
        return len(self._buffer) >= warmup


def open_goal_env(learner: Learner, goal_env: GoalEnv | None = None) -> GoalEnv:
    if not (envs := sorted(task.lead.held(EnvBatch), key=lambda it: it.name != "collector")):
        raise PipelineError("replay.hindsight asks an env for rewards, but no middleware holds make_envs' envs")
    goal_env = goal_env or GoalEnv(learner.policy.spaces)
    goal_env.open(envs[0].make_one())
    return goal_env


def _rewards_differ(fresh: Tree, data: Tree) -> bool:
    """Whether the rewards differ. Only CPU tensors are compared, since the update loop reads nothing from a GPU."""
    given: torch.Tensor | None = data.get("reward")
    return given is not None and given.is_cpu and fresh["reward"].is_cpu and not given.equal(fresh["reward"])
