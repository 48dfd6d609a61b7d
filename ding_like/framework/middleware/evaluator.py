"""Scores the policy on envs of its own."""

import logging
from typing import Any

import numpy as np

from ding_like.config.schedule import Every
from ding_like.config.seeds import generator
from ding_like.envs.batch import EnvBatch, Episode, Outcome
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.stock import SetUpFirst, Stock
from ding_like.framework.roles import Seat
from ding_like.framework.scope import running_scope
from ding_like.policy.actor import Actor, Shard

logger = logging.getLogger("ding_like")


class interaction_evaluator(Stock):
    """Plays `eval.episodes` greedy episodes every `eval.every` env steps, and once at the end.

    Each evaluation starts from the same seeds, so a score depends on the weights alone. A mean of at least
    `eval.stop_value` ends the run.
    """

    _count: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Actor, env: EnvBatch) -> None:
        super().__init__(cfg)
        self._actor = self._expect(policy, Actor, "policy.eval_mode")
        self._envs = self._expect_envs(env, "evaluator")
        self.lag = cfg.eval.lag
        self._is_due = Every(cfg.eval.every)
        self._evaluated: list[object] = []
        writes = ["eval_value", "eval_output", "last_eval_value", "last_eval_iter"]
        stops = [] if cfg.eval.stop_value is None else ["finish"]
        tag(Role.EVALUATOR, reads=["weights", "env_step", "train_iter"], writes=writes + stops)(self)

    def due(self, ctx: Any) -> bool:
        if due := self._is_due(ctx.env_step):
            self._evaluated = [ctx.weights]
        return due

    def due_at_end(self, ctx: Any) -> bool:
        return ctx.weights not in self._evaluated

    def setup(self, ctx: Any) -> None:
        if task.seat.rank:
            running_scope.get().idle = True
            if task.seat.rank == 1:
                logger.warning("Only the first of the %d evaluators has work.", task.seat.size)
            return
        self._count = min(self.cfg.env.eval_num, self.cfg.eval.episodes)
        self._envs.open(range(self._count))

    def close(self) -> None:
        self._envs.close()

    def __call__(self, ctx: Any) -> None:
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        episodes = self._play()
        returns = np.array([episode.score for episode in episodes])
        lengths = np.array([episode.length for episode in episodes])
        ctx.eval_value = ctx.last_eval_value = mean = float(returns.mean())
        ctx.eval_output = {"returns": returns, "lengths": lengths}
        ctx.last_eval_iter = ctx.train_iter
        task.log({"eval/return": mean, "eval/return_std": returns.std(), "eval/length": lengths.mean()})
        if self.cfg.eval.stop_value is not None and mean >= self.cfg.eval.stop_value:
            task.finish = True

    def _play(self) -> list[Episode]:
        """Each env plays a fixed share. Taking the first episodes to end would favour the short ones."""
        envs, cap, count = self._envs, self.cfg.eval.max_episode_steps, self._count
        owed = [len(Seat(env, count).share(self.cfg.eval.episodes)) for env in range(count)]
        out = Outcome(
            np.zeros_like(envs.obs), np.zeros(count, np.float32), np.zeros(count, bool), np.zeros(count, bool)
        )
        played: list[Episode] = []
        shards = [Shard(slice(None), generator(self.cfg.seed, "evaluating"))]
        envs.reset()
        while any(owed):
            obs = envs.obs.copy()
            ended = envs.step(self._actor.policy.exploit(self._actor.forward(obs, shards)), out)
            envs.check_finite(obs[None], out.next_obs[None], out.reward[None])
            for episode in ended + envs.cut_at(cap):
                if owed[episode.env]:
                    owed[episode.env] -= 1
                    played.append(episode)
        if cut := sum(episode.length >= cap for episode in played):
            logger.warning("%d evaluation episodes were cut at eval.max_episode_steps (%d).", cut, cap)
        return played
