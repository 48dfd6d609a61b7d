"""Collects one rollout an iteration."""

import logging
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ding_like.data import to_tree
from ding_like.envs import EnvBatch, Episode
from ding_like.framework import Role, Snapshot, tag, task
from ding_like.framework.middleware.env_user import EnvUser
from ding_like.framework.middleware.noise import Noise
from ding_like.framework.middleware.set_up_first import SetUpFirst
from ding_like.learning import Actor, DeviceLoop, Players, RolloutLoop, collector_envs, returns_by_agent, why_on_host

logger = logging.getLogger("ding_like")

_ENV = attrgetter("env")


class StepCollector(EnvUser):
    """Steps this node's share of the `env.num` envs, for `collect.n_sample` steps over all nodes."""

    _loop: Any = SetUpFirst()
    _state = Snapshot(0, {})

    def __init__(self, cfg: Any, policy: Actor | Players, env: EnvBatch) -> None:
        super().__init__(cfg, env, "collector")
        self._actor: Any = self.expect(policy, Actor | Players, "policy.collect_mode")
        self.needs_copies = type(self) is not StepCollector
        self.stays_on_lead = env.spaces.device is not None
        self._on_device = self.stays_on_lead and not why_on_host(cfg, env)
        self.lag = 0 if self._on_device else cfg.collect.max_policy_lag
        algorithm, self._has_agents = self._actor.policy, isinstance(policy, Players)
        self._has_opponents = isinstance(policy, Players) and policy.policy.needs_opponents
        reads = ["weights", *["collect_kwargs"] * algorithm.needs_eps, *["env_step"] * algorithm.warms_up_at_random]
        self.holds += [algorithm] * self._has_agents  # where for_policy finds the policies
        self._changes_each_time = self._has_agents or algorithm.memory is not None
        self._marks_restarts = not self._has_agents and algorithm.off_policy and cfg.replay.nstep > 1
        writes = ["trajectories", "env_step", "env_episode", *["pool_outcomes"] * self._has_opponents]
        tag(Role.COLLECTOR, reads + ["fixed_players"] * self._has_opponents, writes)(self)

    def setup(self, ctx: Any) -> None:
        self._state = Snapshot(0, {})
        if not (indices := collector_envs(self._actor, self._envs, task.seat)):
            task.stay_idle()
            return
        self._envs.open(indices, with_state=self._has_agents and self._actor.needs_state)
        self._loop = self._build_loop(self.cfg.collect.n_sample // self.cfg.env.num)
        self._noise = Noise(self._actor.policy, indices, self._envs.next_run)
        self._loop.reset(self._envs.next_run)

    def state_dict(self) -> Snapshot:
        """Return the same snapshot until the state changes, so that it is sent only once."""
        if envs := self._envs.indices:
            before = self._state.data.get(envs.start)
            if self._changes_each_time or not before or before["noise"] is not self._noise.state:
                self._state = Snapshot(0, {envs.start: {"noise": self._noise.state, "loop": self._loop.state_dict()}})
        return self._state

    def split_states(self, saved: Sequence[Snapshot], nodes: int) -> list[Snapshot]:
        return [Snapshot(0, {first: part for state in saved for first, part in state.data.items()})] * nodes

    def load_state_dict(self, state: Snapshot) -> None:
        if self._envs.indices:
            self._noise = Noise(self._actor.policy, self._envs.indices, self._envs.next_run - 1)
            self._noise.load_states([part["noise"] for part in state.data.values()])
            self._loop.load_states([part["loop"] for part in state.data.values()])

    def __call__(self, ctx: Any) -> None:
        if self._on_device:
            self._collect_on_device(ctx)
            return
        loop, policy = self._loop, self._actor.policy
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        if self._has_opponents:
            self._actor.load_opponents(ctx.fixed_players)
        if self._has_agents:
            kwargs = {name: self._settings(ctx, it, name) for name, it in policy.trained.items()}
        else:
            kwargs = self._settings(ctx, policy, None)
        noise = self._noise.take(self._envs.steps, loop.rollout.steps)
        restarted = self._envs.restarted if self._marks_restarts else None
        ignored = getattr(policy.explore, "ignored_outputs", ())
        episodes = loop.play(lambda out, step: policy.explore(out, noise[step], **kwargs), without=ignored)

        if restarted is not None:
            loop.rollout.put(0, {"restarted": restarted})
        ctx.trajectories = loop.trajectories(copy=task.on_lead)
        ctx.env_step += int(np.count_nonzero(loop.rollout.arrays["valid"]))
        ctx.env_episode += len(episodes)
        # Sort by env, so that the metric rows do not depend on how the envs are divided among nodes.
        episodes.sort(key=_ENV)
        for episode in episodes:
            task.log(self._row(episode))
        if self._has_opponents:
            ctx.pool_outcomes = [
                [it.agents.opponent, it.agents.outcome] for it in episodes if it.agents.opponent is not None
            ]

    def _build_loop(self, steps: int) -> RolloutLoop | DeviceLoop:
        actor, envs, collect = self._actor, self._envs, self.cfg.collect
        if self._on_device:
            if collect.max_policy_lag or collect.device != "cpu":
                logger.warning("collect.max_policy_lag and collect.device have no effect on an env of tensors.")
            return DeviceLoop(actor.policy.learn_mode, envs, steps, self._marks_restarts)
        if self.stays_on_lead:
            logger.info("The env's tensors are copied to the host, because %s.", why_on_host(self.cfg, envs))
        return RolloutLoop(actor, envs, steps)

    def _collect_on_device(self, ctx: Any) -> None:
        """Thousands of envs end too many episodes for a row each, so a rollout has one row, with their means."""
        loop, policy = self._loop, self._actor.policy
        if loop.explores_in_torch:
            rollout = loop.play(None)
        else:
            noise, kwargs = self._noise.take(self._envs.steps, loop.steps), self._settings(ctx, policy, None)
            rollout = loop.play(lambda out, step: policy.explore(out, noise[step], **kwargs))
        steps, episodes = loop.measure(rollout)
        ctx.trajectories = to_tree(rollout)
        ctx.env_step += steps
        ctx.env_episode += episodes.get("episodes", 0)
        if episodes:
            task.log({f"collect/{name}": value for name, value in episodes.items()})

    def _settings(self, ctx: Any, policy: Any, name: str | None) -> dict[str, Any]:
        """The keyword arguments of a policy's `explore`."""
        given = self.read_field(ctx, "collect_kwargs", name or "eps") if policy.needs_eps else {}
        given = given[name] if name and given else given
        if not policy.warms_up_at_random:
            return given
        return {**given, "at_random": ctx.env_step < policy.cfg.replay.warmup and not policy.cfg.init_from}

    def _row(self, episode: Episode) -> dict[str, float]:
        row = {} if math.isnan(episode.score) else {"collect/return": episode.score}
        row["collect/length"] = episode.length
        if episode.agents:
            row |= {f"collect/{name}": value for name, value in returns_by_agent([episode]).items()}
        for key in self._envs.info_keys:
            if key not in episode.info:
                row[f"collect/missing/{key}"] = 1
            elif key in self.cfg.env.info_keys:
                row[f"collect/info/{key}"] = episode.info[key]
        return row
