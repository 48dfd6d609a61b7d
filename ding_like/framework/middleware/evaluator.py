"""Scores the policy on envs of its own."""

import logging
from typing import Any

import numpy as np

from ding_like.config.schedule import Every
from ding_like.config.seeds import generator
from ding_like.envs.batch import EnvBatch
from ding_like.envs.job import Episode
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.player import Player
from ding_like.framework.middleware.stock import SetUpFirst, Stock
from ding_like.framework.scope import running_scope
from ding_like.policy.actor import Actor, Shard

logger = logging.getLogger("ding_like")

_STEPS_A_CHECK = 16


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
        self._count = self._envs.fixed_count or min(self.cfg.env.eval_num, self.cfg.eval.episodes)
        self._envs.open(range(self._count))
        self._envs.reset()  # now, so that envs which cannot be built end the run before it trains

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
        row = {"eval/return": mean, "eval/return_std": returns.std(), "eval/length": lengths.mean()}
        for key in self.cfg.env.info_keys:
            if values := [episode.info[key] for episode in episodes if key in episode.info]:
                row[f"eval/info/{key}"] = np.mean(values)
        task.log(row)
        if self.cfg.eval.stop_value is not None and mean >= self.cfg.eval.stop_value:
            task.finish = True

    def _play(self) -> list[Episode]:
        """In rounds of one episode an env. Taking the first episodes to end would favour the short ones."""
        cap, wanted, exploit = self.cfg.eval.max_episode_steps, self.cfg.eval.episodes, self._actor.policy.exploit
        shards = [Shard(slice(None), generator(self.cfg.seed, "evaluating"))]
        player, played = Player(self._actor, self._envs, shards, _STEPS_A_CHECK), []
        for turn, done in enumerate(range(0, wanted, self._count)):
            player.reset(turn, cap)
            played += player.finish(range(min(self._count, wanted - done)), lambda out, step: {"action": exploit(out)})
        if cut := sum(episode.length >= cap for episode in played):
            logger.warning("%d evaluation episodes were cut at eval.max_episode_steps (%d).", cut, cap)
        return played
