"""Shows progress, and hands metric rows to users' sinks."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean, stdev
from typing import Any

from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.framework.middleware.progress import Progress

logger = logging.getLogger("ding_like")

_RECENT_EPISODES = 20
Row = dict[str, float]


@tag(Role.LEARNER, reads=["env_step"])
class online_logger(BaseMiddleware):
    """Shows steps, speed and return. Each of `sinks` is called with every row of the metrics, on the lead alone."""

    def __init__(self, cfg: Any, sinks: Iterable[Callable[[Row], object]] = ()) -> None:
        super().__init__(cfg)
        self._sinks = list(sinks)
        self._returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._eval_return: float | None = None
        self._overshoots = 0
        self._progress = Progress(self._scores)
        self._held_out_loss: float | None = None
        if self.clock != "env_step":
            tag(Role.LEARNER, [self.clock])(self)

    def setup(self, ctx: Any) -> None:
        self._lead = task.lead

    def __call__(self, ctx: Any) -> None:
        self._progress.show(self.now(ctx), self.budget)
        self._overshoots += self.now(ctx) >= self.budget
        if self._overshoots == 3:
            logger.warning("The run goes on past max_%s. termination_checker(cfg) would end it there.", self.clock)

    def close(self) -> None:
        self._progress.close()
        if (summary := self._lead.summary) and summary["status"] != "failed":
            goal, score = self.cfg.eval.stop_value, summary["eval_return"]
            result = "" if score is None else f" Evaluation return: {score:.5g}"
            if score is not None:
                result += f", which reaches eval.stop_value ({goal:g})." if goal is not None and score >= goal else "."
            print(
                f"{summary['status'].capitalize()} after {summary[self.clock]:,} steps in {summary['wall_s']:.1f} s."
                f"{result}{self._gap_to_training(score)}\nThe run is in {summary['run_dir']}",
                file=sys.stderr,
            )

    def on_run_resume(self, ctx: Any) -> None:
        self._eval_return = ctx.last_eval_value if ctx.last_eval_iter >= 0 else None

    def on_metrics_row(self, row: Row) -> None:
        if "collect/return" in row:
            self._returns.append(row["collect/return"])
        self._eval_return = row.get("eval/return", self._eval_return)
        self._held_out_loss = row.get("eval/loss", self._held_out_loss) if self.clock != "env_step" else None
        for sink in self._sinks:
            sink(dict(row))

    def _gap_to_training(self, score: float | None) -> str:
        """Return a hint if greedy evaluation scored far below training, as when a policy relies on its randomness."""
        if score is None or self.cfg.eval.sample or len(self._returns) < _RECENT_EPISODES // 2:
            return ""
        mean, error = fmean(self._returns), stdev(self._returns) / len(self._returns) ** 0.5
        if mean - score <= max(4 * error, max(abs(mean), abs(score)) / 4):
            return ""
        return (
            f"\nIn training, where actions are sampled, the return was {mean:.4g}, and greedy actions earn far less. "
            "eval.sample, `ditask eval --sample`, `ditask export --sample` and act(obs, sample=True) sample too."
        )

    def _scores(self) -> str:
        scores = {"return": fmean(self._returns) if self._returns else None, "eval": self._eval_return}
        scores["held-out loss"] = self._held_out_loss
        return ", ".join(f"{name} {score:.4g}" for name, score in scores.items() if score is not None)
