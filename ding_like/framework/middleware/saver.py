"""Writes the latest and the best checkpoint, and resumes from the latest."""

import itertools
import json
import logging
import math
import time
from functools import cached_property
from typing import Any

from ding_like.config.resuming import differences, refuse_changes
from ding_like.config.schedule import Every
from ding_like.config.upgrade import upgraded
from ding_like.data import ReplayBuffer
from ding_like.data.replay.files import ReplayFiles
from ding_like.envs import EnvBatch
from ding_like.envs.descriptions import describe, spaces_from
from ding_like.errors import ConfigError, UsageError
from ding_like.framework import Role, tag, task
from ding_like.framework.middleware.base import SetUpFirst, Stock
from ding_like.policy import Policy
from ding_like.run.checkpoint import read_checkpoint, write_checkpoint
from ding_like.run.files import writing
from ding_like.run.folder import RunFolder
from ding_like.run.saves import Saves

logger = logging.getLogger("ding_like")

_UNCHANGED: dict[str, Any] = {"attributes": {}, "digest": None}


@tag(Role.LEARNER, reads=["env_step", "train_iter"])
class CkptSaver(Stock):
    """Saves `latest` as often as `checkpoint` says and at the end, and `best` when an evaluation sets a record."""

    _lead: Any = SetUpFirst()

    def __init__(self, cfg: Any, policy: Policy) -> None:
        super().__init__(cfg)
        self._policy = self._expect(policy, Policy, "the policy itself")  # type: ignore[type-abstract]
        self._is_due, self._saves = Every(cfg.checkpoint.every), Saves()
        self._best, self._due_at = -math.inf, math.inf
        self._task: dict[str, Any] = _UNCHANGED
        """What the program had changed in the evaluator's envs at the last evaluation."""

    def setup(self, ctx: Any) -> None:
        self._lead = lead = task.lead
        self._config, self._first_values = self.describe_config(len(lead.plan.nodes_of("collector")))
        self._buffers, self._own_env = lead.held(ReplayBuffer), not all(envs.is_named for envs in lead.held(EnvBatch))
        self._restart_timer()

    def __call__(self, ctx: Any) -> None:
        assert self._lead
        self._saves.check()

    def close(self) -> None:
        self._saves.finish()

    def on_iteration_end(self, ctx: Any) -> None:
        """Save if due. This hook makes a checkpoint hold a whole iteration, wherever the saver is in the pipeline."""
        if self._is_due(ctx.env_step):
            self._lead.settle()
            self._save_latest(ctx)
        elif time.monotonic() >= self._due_at:  # take no reply early here, since timing must not change the result
            self._save_latest(ctx)

    def on_section_reply(self, sent: dict[str, Any], written: dict[str, Any]) -> None:
        score = written.get("eval_value", -math.inf)
        if (played := written.get("eval_task")) is not None:
            # Up to format 3 the score was the sum of the rewards, also where a wrapper had recorded another.
            if played["digest"] != self._task["digest"] or (played["recorded"] and "recorded" not in self._task):
                self._retire_best()
                self._lead.record.restart_best(score if score > -math.inf else None)
            self._task = played
        if score > self._best and sent.get("weights") is not None:
            self._best = score
            # The weights on the ticket: the learner may have trained on since.
            data = sent["weights"].data
            state = {"model": self._policy.learn_mode.weights.by_name(data)}
            state |= {name: data[name] for name in ["normalizer"] if name in data}
            counters = {name: sent.get(name) for name in ("env_step", "train_iter")}
            write_checkpoint(
                self._folder.checkpoint("best"), {**self._about, **counters, "eval_return": score, **state}
            )

    def on_run_end(self, ctx: Any) -> dict[str, Any]:
        self._save_latest(ctx)
        self._saves.finish()
        return self._policy.learn_mode.facts()

    def restore_run(self, ctx: Any) -> dict[str, Any] | None:
        """Load the latest checkpoint and return the task's part of it, or None if there is no such checkpoint."""
        latest, best = self._read("latest"), None
        try:
            best = self._read("best")
        except UsageError as error:
            if latest is None:
                raise
            logger.warning("The next evaluation gives a new best checkpoint: %s", error)
        if best is not None:  # `best` may be newer than `latest`
            self._best, self._task = best["eval_return"], best.get("eval_task", _UNCHANGED)
            if self._scored_differently(best):
                self._retire_best()
        best_score = self._best if self._best > -math.inf else None
        self._lead.record.restart_best(best_score)
        if latest is None:
            logger.warning("The run has no checkpoint yet, so it starts from its first step.")
            return None
        if len(latest["replays"]) != len(self._buffers):
            raise UsageError(
                f"the checkpoint has {len(latest['replays'])} replay(s), and this pipeline {len(self._buffers)}"
            )
        self._policy.learn_mode.load_state_dict(latest)
        ctx.weights = self._policy.learn_mode.snapshot()
        for files, listed in zip(self._replays, latest["replays"], strict=True):
            files.load(listed)
        logger.info("The run goes on from its checkpoint at %s steps.", f"{latest['env_step']:,}")
        state: dict[str, Any] = {**latest["task"], "config": latest["config"]}
        state["record"]["best_eval_return"] = best_score
        if self._scored_differently(latest):
            state["record"]["eval_return"] = None
            state["context"] |= {"last_eval_iter": -1, "last_eval_value": -math.inf}
        if differences(latest["config"], self._config):  # the next resume takes its settings from the checkpoint
            self._due_at = 0
        return state

    def on_run_resume(self, ctx: Any) -> None:
        self._is_due(ctx.env_step)

    def _scored_differently(self, saved: dict[str, Any]) -> bool:
        """Whether the checkpoint was evaluated on another task, or with another kind of score."""
        if "eval_task" not in saved and self._config["env"]["score_key"]:  # up to format 3, rewards stood in for it
            return True
        return _evaluated_task(saved["config"], self._own_env) != _evaluated_task(self._config, self._own_env)

    def _retire_best(self) -> None:
        """Rename the best checkpoint and forget its score, which does not apply to the current evaluation task."""
        self._best, path = -math.inf, self._folder.checkpoint("best")
        if path.exists():
            names = (self._folder.checkpoint(f"best-task-{number}") for number in itertools.count(1))
            with writing(path):
                kept = path.rename(next(name for name in names if not name.exists()))
            logger.info("The evaluator's task has changed, so `best` starts afresh. The old one is now %s.", kept.name)

    def _restart_timer(self) -> None:
        self._due_at = time.monotonic() + (self.cfg.checkpoint.every_s or math.inf)

    @property
    def _folder(self) -> RunFolder:
        folder: RunFolder = self._lead.folder
        return folder

    @property
    def _about(self) -> dict[str, Any]:
        own = {"own_module": self._policy.own, "own_env": self._own_env, "eval_task": self._task}
        return {"config": {**self._config, "run_dir": None}, "spaces": describe(self._policy.spaces), **own}

    @cached_property
    def _replays(self) -> list[ReplayFiles]:
        home = self._folder.checkpoint("latest").parent
        return [ReplayFiles(buffer, home / f"replay-{place}") for place, buffer in enumerate(self._buffers)]

    def _read(self, which: str) -> dict[str, Any] | None:
        if not self._folder.checkpoint(which).exists():
            return None
        saved = read_checkpoint(self._folder.checkpoint(which))
        saved["config"] = upgraded(saved["config"])
        refuse_changes(saved["config"], self._config)
        if saved["own_env"] and not self._own_env:
            raise UsageError("the run's env came from a function in its script. Resume it with its --main.")
        then, now = spaces_from(saved["spaces"]), spaces_from(self._about["spaces"])
        if not then.fits(now):
            raise ConfigError(f"the run that this resumes had an env with {then}, and this one has {now}")
        if then.normalized != now.normalized:
            raise ConfigError("the env has other normalising wrappers than in the run that this resumes")
        return saved

    def _save_latest(self, ctx: Any) -> None:
        self._saves.finish()
        state = {
            **self._about,
            **{name: getattr(ctx, name) for name in ("env_step", "train_iter", "env_episode")},
            **self._policy.learn_mode.state_dict(),
            "task": self._lead.state(),
            "before_script": self._first_values,
        }
        state["replays"] = [files.list_parts() for files in self._replays]
        self._saves.begin(self._folder.checkpoint("latest"), state, self._replays)
        self._restart_timer()


def _evaluated_task(config: dict[str, Any], own_env: bool) -> str:
    env, settings = config["env"], config["eval"]
    scoring = env.get("score_key"), settings.get("sample", False), settings["max_episode_steps"]
    # A script's own env function may read `user`. As JSON, a tuple equals a list.
    parts = env["kwargs"] | env["eval_kwargs"], scoring, config["user"] if own_env else None
    return json.dumps(parts, sort_keys=True)
