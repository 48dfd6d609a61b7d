"""Collects one rollout an iteration."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from ding_like.config import generator
from ding_like.envs import EnvBatch, Episode
from ding_like.framework import Role, Snapshot, tag, task
from ding_like.framework.middleware.env_state import KeepsEnvState
from ding_like.framework.middleware.set_up_first import SetUpFirst
from ding_like.learning import Actor, RolloutLoop, collector_envs

_STEPS_A_DRAW = 128
_ENV = attrgetter("env")


class StepCollector(KeepsEnvState):
    """Steps this node's share of the `env.num` envs, for `collect.n_sample` steps over all nodes."""

    _loop: Any = SetUpFirst()
    _is_fresh = True

    def __init__(self, cfg: Any, policy: Actor, env: EnvBatch) -> None:
        super().__init__(cfg, env, "collector")
        self._actor = self.expect(policy, Actor, "policy.collect_mode")
        self.needs_copies = type(self) is not StepCollector
        self.lag = cfg.collect.max_policy_lag
        algorithm = policy.policy
        reads = ["weights", *["collect_kwargs"] * algorithm.needs_eps, *["env_step"] * algorithm.warms_up_at_random]
        self._marks_restarts = algorithm.off_policy and cfg.replay.nstep > 1
        tag(Role.COLLECTOR, reads, writes=["trajectories", "env_step", "env_episode"])(self)

    def setup(self, ctx: Any) -> None:
        if not (indices := collector_envs(self._actor, self._envs, task.seat)):
            task.stay_idle()
            return
        self._envs.open(indices)
        self._start()

    def load_state_dict(self, state: Snapshot) -> None:
        super().load_state_dict(state)
        if self._envs.indices:
            self._start()

    def __call__(self, ctx: Any) -> None:
        loop, policy = self._loop, self._actor.policy
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        kwargs = self.read_field(ctx, "collect_kwargs", "eps") if policy.needs_eps else {}
        if policy.warms_up_at_random:
            kwargs = {**kwargs, "at_random": ctx.env_step < self.cfg.replay.warmup}
        noise = next(self._noise)
        episodes = loop.play(lambda out, step: policy.explore(out, noise[step], **kwargs))

        if self._marks_restarts:
            loop.rollout.put(0, {"restarted": np.full(len(self._envs.indices), self._is_fresh)})
            self._is_fresh = False
        ctx.trajectories = loop.rollout.tree(copy=task.on_lead)
        ctx.env_step += int(np.count_nonzero(loop.rollout.arrays["valid"]))
        ctx.env_episode += len(episodes)
        # Sort by env, so that the metric rows do not depend on how the envs are divided among nodes.
        for episode in sorted(episodes, key=_ENV):
            task.log(self._row(episode))

    def _row(self, episode: Episode) -> dict[str, float]:
        row = {} if math.isnan(episode.score) else {"collect/return": episode.score}
        row["collect/length"] = episode.length
        for key in self._envs.info_keys:
            if key not in episode.info:
                row[f"collect/missing/{key}"] = 1
            elif key in self.cfg.env.info_keys:
                row[f"collect/info/{key}"] = episode.info[key]
        return row

    def _start(self) -> None:
        run, self._starts, steps = self._starts, self._starts + 1, self.cfg.collect.n_sample // self.cfg.env.num
        rngs = [generator(self.cfg.seed, "exploration", index, run) for index in self._envs.indices]
        self._noise = self._draw_noise(rngs, steps)
        self._loop = RolloutLoop(self._actor, self._envs, steps)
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
