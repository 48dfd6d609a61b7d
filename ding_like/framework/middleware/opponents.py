"""Supplies the players that do not learn, and keeps the pool for self-play."""

from typing import Any

from ding_like.framework import Role, tag
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.learning import Policies, Tree

_WEIGHT_OF_A_MATCH = 0.02
"""How far one outcome moves the estimate of the score against a snapshot."""
_LEAST_ODDS = 0.01
"""Even a snapshot that always loses is met now and then, so that its score stays current."""


@tag(Role.LEARNER, reads=["env_step", "weights", "pool_outcomes", "fixed_players"], writes=["fixed_players", "weights"])
class opponent_handler(BaseMiddleware):
    """Publishes the frozen policies, other runs' policies and the pool. Put it before the collector.

    A snapshot joins the pool every `agents.self_play.every` env steps, under that step as its id. It is drawn with odds
    of `(1 - score)²`, where the score is the learner's against it. A full pool drops the easiest.
    """

    def __init__(self, cfg: Any, policies: Policies) -> None:
        super().__init__(cfg)
        self._policies = self.expect(policies, Policies, "the Policies themselves")

    def setup(self, ctx: Any) -> None:
        policies = self._policies
        frozen = {name: it for name, it in policies.by_name.items() if name not in policies.trained}
        ctx.weights = (ctx.weights or {}) | {name: it.learn_mode.snapshot() for name, it in frozen.items()}
        self._is_checked = False

    def __call__(self, ctx: Any) -> None:
        known = ctx.fixed_players or {"runs": {}, "pool": {}}
        runs = known["runs"] if self._is_checked else self._policies.check_players(known["runs"])
        self._is_checked = True
        ctx.fixed_players = {"runs": runs, "pool": self._pool(known["pool"], ctx) if self.cfg.agents.self_play else {}}

    def _pool(self, before: dict[int, Tree], ctx: Any) -> dict[int, Tree]:
        settings, pool = self.cfg.agents.self_play, {number: dict(member) for number, member in before.items()}
        for number, outcome in ctx.pool_outcomes or ():
            if number in pool:
                pool[number]["score"] += _WEIGHT_OF_A_MATCH * (outcome - pool[number]["score"])
        if not pool or ctx.env_step // settings.every > max(pool) // settings.every:
            while len(pool) >= settings.pool:
                del pool[max(pool, key=lambda number: pool[number]["score"])]
            pool[ctx.env_step] = {"weights": {name: ctx.weights[name] for name in self._policies.trained}, "score": 0.5}
        for member in pool.values():
            member["odds"] = (1 - member["score"]) ** 2 + _LEAST_ODDS
        return pool
