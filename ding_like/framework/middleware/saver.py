"""Writes the latest and the best checkpoint."""

import math
from typing import Any

from ding_like.config.schedule import Every
from ding_like.framework import Role, tag
from ding_like.framework.middleware.stock import SetUpFirst, Stock
from ding_like.framework.plan import Plan
from ding_like.framework.scope import current_lead
from ding_like.policy import Policy
from ding_like.run.checkpoint import write_checkpoint


@tag(Role.LEARNER, reads=["env_step", "train_iter"])
class CkptSaver(Stock):
    """Saves `latest` every `checkpoint.every` env steps and at the end, and `best` when an evaluation sets a record."""

    _lead: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Policy) -> None:
        super().__init__(cfg)
        self._policy = self._expect(policy, Policy, "the policy itself")  # type: ignore[type-abstract]
        self._is_due = Every(cfg.checkpoint.every)
        self._best = -math.inf

    def setup(self, ctx: Any) -> None:
        self._lead = current_lead()

    def __call__(self, ctx: Any) -> Any:
        lead = self._lead
        yield  # a checkpoint holds a whole iteration, wherever the saver stands
        if self._is_due(ctx.env_step):
            lead.settle()
            self._save_latest(ctx)

    def _run_config(self, plan: Plan) -> dict[str, Any]:
        self._config = super()._run_config(plan)
        return self._config

    def _on_reply(self, sent: dict[str, Any], written: dict[str, Any]) -> None:
        score = written.get("eval_value", -math.inf)
        if score > self._best and sent.get("weights") is not None:
            self._best = score
            # The weights on the ticket: the learner may have trained on since.
            data = sent["weights"].data
            state = {"model": self._policy.learn_mode.weights.by_name(data)}
            state |= {name: data[name] for name in ["normalizer"] if name in data}
            counters = {name: sent.get(name) for name in ("env_step", "train_iter")}
            self._save("best", {**counters, "eval_return": score, **state})

    def _on_end(self, ctx: Any) -> dict[str, Any]:
        self._save_latest(ctx)
        return self._policy.learn_mode.facts()

    def _save_latest(self, ctx: Any) -> None:
        counters = {name: getattr(ctx, name) for name in ("env_step", "train_iter", "env_episode")}
        best = None if self._best == -math.inf else self._best
        self._save("latest", {**counters, "best_eval_return": best, **self._policy.learn_mode.state_dict()})

    def _save(self, which: str, state: dict[str, Any]) -> None:
        folder = self._lead.record.folder
        assert folder is not None
        about = {"config": {**self._config, "run_dir": None}, "spaces": self._policy.spaces.describe()}
        write_checkpoint(folder.path / "ckpt" / f"{which}.safetensors", {**about, **state})
