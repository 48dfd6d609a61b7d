"""Scores the policy on envs of its own."""

import logging
import math
from typing import Any

import numpy as np

from ding_like.config import Every
from ding_like.envs import EnvBatch
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.env_user import EnvUser
from ding_like.framework.middleware.set_up_first import SetUpFirst
from ding_like.learning import Actor, Players, Ratings, evaluate, evaluator_envs, summarize

logger = logging.getLogger("ding_like")


class interaction_evaluator(EnvUser):
    """Plays `eval.episodes` episodes every `eval.every` env steps, and at the end: greedy, unless `eval.sample`.

    Each evaluation starts from the same seeds, so a score depends on the weights alone. A mean of at least
    `eval.stop_value` ends the run.
    """

    _open_envs: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Actor | Players, env: EnvBatch) -> None:
        super().__init__(cfg, env, "evaluator")
        self._actor: Any = self.expect(policy, Actor | Players, "policy.eval_mode")
        self._has_opponents = isinstance(policy, Players) and policy.policy.needs_opponents
        self._ratings = Ratings() if cfg.agents.self_play else None
        self.holds += filter(None, [self._ratings])
        self.lag = cfg.eval.lag
        self._is_due = Every(cfg.eval.every)
        self._evaluated: list[object] = []
        self._warned: set[str] = set()
        writes = ["eval_value", "eval_output", "eval_task", "last_eval_value", "last_eval_iter"]
        stops = [] if cfg.eval.stop_value is None else ["finish"]
        tag(
            Role.EVALUATOR,
            reads=["weights", self.clock, "train_iter", *["fixed_players"] * self._has_opponents],
            writes=writes + stops,
        )(self)

    def due(self, ctx: Any) -> bool:
        if due := self._is_due(self.now(ctx)):
            self._evaluated = [ctx.weights]
        return due

    def due_at_end(self, ctx: Any) -> bool:
        return ctx.weights not in self._evaluated

    def setup(self, ctx: Any) -> None:
        if task.seat.rank:
            task.stay_idle()
            if task.seat.rank == 1:
                logger.warning("Only the first of the %d evaluators has work.", task.seat.size)
            return
        self._envs.open(evaluator_envs(self.cfg, self._envs), with_state=False)
        self._open_envs = self._envs
        self._envs.reset()  # now, so that envs which cannot be built end the run before it trains

    def __call__(self, ctx: Any) -> None:
        self._actor.load(ctx.weights, first_iteration=ctx.total_step == 0)
        if self._has_opponents:
            self._actor.load_opponents(ctx.fixed_players)
        episodes = evaluate(self.cfg, self._actor, self._open_envs)
        row = summarize(self.cfg, episodes)
        for key in self._envs.info_keys:
            if row.get(f"missing/{key}") == len(episodes) and key not in self._warned:
                self._warned.add(key)
                logger.warning("No evaluation episode ended with %r in its info, though the config names it.", key)
        ctx.eval_value = ctx.last_eval_value = mean = -math.inf if math.isnan(row["return"]) else row["return"]
        returns, lengths = np.array([it.score for it in episodes]), np.array([it.length for it in episodes])
        ctx.eval_output = {"returns": returns, "lengths": lengths}
        if self._ratings:
            row["rating"] = self._ratings.add(self.now(ctx), episodes)
            if self._actor.policy.is_symmetric:  # then it chooses `best`
                ctx.eval_output["rating"] = row["rating"]
        if keys := self.cfg.env.info_keys:
            ctx.eval_output["info"] = {key: np.array([it.info.get(key, math.nan) for it in episodes]) for key in keys}
        ctx.eval_task = self._envs.describe_changes()
        ctx.last_eval_iter = ctx.train_iter
        task.log({f"eval/{name}": value for name, value in row.items()})
        if self._is_enough(mean):
            task.finish = True

    def on_run_resume(self, ctx: Any) -> None:
        self._is_due(self.now(ctx))
        if task.lead.ctx.train_iter in [
            ctx.last_eval_iter,
            *(it.get("train_iter") for it in task.lead.open_tickets(self)),
        ]:
            self._evaluated = [ctx.weights]
            if (now := self.now(task.lead.ctx)) >= (task.lead.earlier_config or {}).get(f"max_{self.clock}", math.inf):
                self._is_due(now)  # the run ended with an evaluation there
        if self._is_enough(ctx.last_eval_value):
            logger.warning("The run has already reached eval.stop_value. --set eval.stop_value=null trains on.")
            task.finish = True

    def _is_enough(self, score: float) -> bool:
        return self.cfg.eval.stop_value is not None and score >= self.cfg.eval.stop_value
