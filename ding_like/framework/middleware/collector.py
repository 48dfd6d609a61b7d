"""Collects one rollout an iteration."""

import logging
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.data.replay.nstep import RESTARTED
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import Episode, Scores, wanted_keys
from ding_like.errors import ConfigError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import SetUpFirst, count_shards
from ding_like.framework.middleware.env_state import KeepsEnvState
from ding_like.framework.middleware.rollout_loop import RolloutLoop
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.scope import running_scope
from ding_like.learning import sizes
from ding_like.learning.actor import Actor, Shard
from ding_like.values.packing import Snapshot

logger = logging.getLogger("ding_like")

_STEPS_A_DRAW = 128
_ENV = attrgetter("env")


class StepCollector(KeepsEnvState):
    """Steps this node's share of the `env.num` envs, for `collect.n_sample` steps over all nodes."""

    _loop: Any = SetUpFirst()
    _is_fresh = True

    def __init__(self, cfg: Any, policy: Actor, env: EnvBatch) -> None:
        super().__init__(cfg)
        self._actor = self._expect(policy, Actor, "policy.collect_mode")
        self._envs = self._expect_envs(env, "collector")
        self.needs_copies = type(self) is not StepCollector
        self.lag = cfg.collect.max_policy_lag
        algorithm = policy.policy
        reads = ["weights", *["collect_kwargs"] * algorithm.needs_eps, *["env_step"] * algorithm.warms_up_at_random]
        self._marks_restarts = algorithm.off_policy and cfg.replay.nstep > 1
        tag(Role.COLLECTOR, reads, writes=["trajectories", "env_step", "env_episode"])(self)

    def setup(self, ctx: Any) -> None:
        seat, total = task.seat, self.cfg.env.num
        sizes.check_collecting(self.cfg, self._actor.policy.spaces, seat.size)
        if self._envs.function_count > total:
            raise ConfigError(
                f"make_envs got {self._envs.function_count} functions, but env.num is {total}, so some would never be "
                f"trained on. Set env.num to {self._envs.function_count}, or a multiple of that."
            )
        # A torch model's bits depend on its batch, so a node takes whole shards, and they are the same on any layout.
        count = total if self._actor.row_by_row else count_shards(self.cfg, seat.size)
        shards = [Seat(shard, count).share(total) for shard in seat.share(count)]
        if not shards:
            running_scope.get().idle = True
            if seat.rank == count:
                key = "env.num" if count == total else "env.shards"
                logger.warning("%s is %d, so %d of the %d collectors idle.", key, count, seat.size - count, seat.size)
            return
        self._shards, self._indices = shards, range(shards[0].start, shards[-1].stop)
        self._wanted, self._scores = wanted_keys(self.cfg.env), {env: Scores(self.cfg.env) for env in self._indices}
        self._envs.open(self._indices)
        self._start()

    def load_state_dict(self, state: Snapshot) -> None:
        super().load_state_dict(state)
        if self._indices:
            self._start()

    def __call__(self, ctx: Any) -> None:
        loop, policy = self._loop, self._actor.policy
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        kwargs = self._supplied(ctx, "collect_kwargs", "eps") if policy.needs_eps else {}
        if policy.warms_up_at_random:
            kwargs = {**kwargs, "at_random": ctx.env_step < self.cfg.replay.warmup}
        noise = next(self._noise)
        episodes = loop.play(lambda out, step: policy.explore(out, noise[step], **kwargs))

        if self._marks_restarts:
            loop.rollout.put(0, {RESTARTED: np.full(len(self._indices), self._is_fresh)})
            self._is_fresh = False
        arrays = loop.rollout.arrays
        if (steps := int(np.count_nonzero(arrays["valid"]))) < arrays["valid"].size:
            # An episode that a failure has cut ends with its last whole step, as at a time limit.
            arrays["truncated"][:-1] |= ~arrays["valid"][1:] & ~arrays["terminated"][:-1]
        ctx.trajectories = loop.rollout.tree(copy=running_scope.get().on_lead)
        ctx.env_step += steps
        ctx.env_episode += len(episodes)
        # Sort by env, so that the metric rows do not depend on how the envs are divided among nodes.
        for episode in sorted(episodes, key=_ENV):
            task.log(self._row(*self._scores[episode.env].completed([episode])))

    def _row(self, episode: Episode) -> dict[str, float]:
        row = {} if math.isnan(episode.score) else {"collect/return": episode.score}
        row["collect/length"] = episode.length
        for key in self._wanted:
            if key not in episode.info:
                row[f"collect/missing/{key}"] = 1
            elif key in self.cfg.env.info_keys:
                row[f"collect/info/{key}"] = episode.info[key]
        return row

    def _start(self) -> None:
        run, self._starts, seed, first = self._starts, self._starts + 1, self.cfg.seed, self._indices.start
        shards = [
            Shard(slice(rows.start - first, rows.stop - first), generator(seed, "acting", rows.start, run))
            for rows in self._shards
        ]
        steps = self.cfg.collect.n_sample // self.cfg.env.num
        self._noise = self._draw_noise([generator(seed, "exploration", index, run) for index in self._indices], steps)
        self._loop = RolloutLoop(self._actor, self._envs, shards, steps)
        self._loop.reset(run)
        self._is_fresh = True

    def _draw_noise(self, rngs: list[np.random.Generator], steps: int) -> Iterator[Any]:
        """Yield each rollout's `[T, N, ...]` noise.

        Short rollouts share one draw, since a draw costs a call per env.
        """
        rollouts = -(-_STEPS_A_DRAW // steps)
        while True:
            drawn = np.stack([self._actor.policy.noise(rng, rollouts * steps) for rng in rngs], axis=1)
            yield from np.split(drawn, rollouts)
