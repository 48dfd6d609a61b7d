"""Collects one rollout an iteration."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.envs.batch import EnvBatch
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.player import Player
from ding_like.framework.middleware.stock import SetUpFirst, Stock, count_shards
from ding_like.framework.roles import Seat
from ding_like.framework.scope import running_scope
from ding_like.policy.actor import Actor, Shard

logger = logging.getLogger("ding_like")

_STEPS_A_DRAW = 128


class StepCollector(Stock):
    """Steps this node's share of the `env.num` envs, for `collect.n_sample` steps over all nodes."""

    _player: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Actor, env: EnvBatch) -> None:
        super().__init__(cfg)
        self._actor = self._expect(policy, Actor, "policy.collect_mode")
        self._envs = self._expect_envs(env, "collector")
        self._runs = itertools.count()
        self.lag = cfg.collect.max_policy_lag
        reads = ["weights", "collect_kwargs"] if policy.policy.needs_eps else ["weights"]
        tag(Role.COLLECTOR, reads, writes=["trajectories", "env_step", "env_episode"])(self)

    def setup(self, ctx: Any) -> None:
        seat, total, seed = task.seat, self.cfg.env.num, self.cfg.seed
        # A torch model's bits depend on its batch, so a node takes whole shards, and they are the same on any layout.
        count = total if self._actor.row_by_row else count_shards(self.cfg, seat.size)
        shards = [Seat(shard, count).share(total) for shard in seat.share(count)]
        if not shards:
            running_scope.get().idle = True
            if seat.rank == count:
                key = "env.num" if count == total else "env.shards"
                logger.warning("%s is %d, so %d of the %d collectors idle.", key, count, seat.size - count, seat.size)
            return
        indices = range(shards[0].start, shards[-1].stop)
        # A further task.run() must not repeat the first one's episodes.
        run = next(self._runs)
        own = [
            Shard(
                slice(rows.start - indices.start, rows.stop - indices.start), generator(seed, "acting", rows.start, run)
            )
            for rows in shards
        ]
        rngs = [generator(seed, "exploration", index, run) for index in indices]
        self._noise = self._draw_noise(rngs, self.cfg.collect.n_sample // total)
        self._envs.open(indices, seat.size)
        self._player = Player(self._actor, self._envs, own, self.cfg.collect.n_sample // total)
        self._player.reset(run)

    def close(self) -> None:
        self._envs.close()

    def __call__(self, ctx: Any) -> None:
        player, policy = self._player, self._actor.policy
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        kwargs = ctx.collect_kwargs if policy.needs_eps else {}
        noise = next(self._noise)
        episodes = player.play(lambda out, step: policy.explore(out, noise[step], **kwargs))

        arrays = player.rollout.arrays
        if (steps := int(np.count_nonzero(arrays["valid"]))) < arrays["valid"].size:
            # An episode that a failure has cut ends with its last whole step, as at a time limit.
            arrays["truncated"][:-1] |= ~arrays["valid"][1:] & ~arrays["terminated"][:-1]
        ctx.trajectories = player.rollout.tree()
        ctx.env_step += steps
        ctx.env_episode += len(episodes)
        # By env, so that the rows come in one order however the envs are dealt out.
        for episode in sorted(episodes, key=lambda episode: episode.env):
            info = {f"collect/info/{key}": value for key, value in episode.info.items()}
            task.log({"collect/return": episode.score, "collect/length": episode.length, **info})

    def _draw_noise(self, rngs: list[np.random.Generator], steps: int) -> Iterator[Any]:
        """Each rollout's `[T, N, ...]` noise. Short rollouts share a draw, which costs a call for each env."""
        rollouts = -(-_STEPS_A_DRAW // steps)
        while True:
            drawn = np.stack([self._actor.policy.noise(rng, rollouts * steps) for rng in rngs], axis=1)
            yield from np.split(drawn, rollouts)
