"""Writes and reads the checkpoints that a resume, `eval`, `export` and `load_policy` open."""

import itertools
import json
import logging
import math
from functools import cached_property
from typing import Any

from ding_like.config.resuming import differences, refuse_changes
from ding_like.config.schedule import clock_of
from ding_like.config.upgrade import upgraded
from ding_like.data import ReplayBuffer
from ding_like.data.replay.files import ReplayFiles
from ding_like.envs import EnvBatch
from ding_like.envs.descriptions import describe, spaces_from
from ding_like.errors import ConfigError, UsageError
from ding_like.framework import Snapshot, task
from ding_like.policy import Policies, Policy
from ding_like.run.checkpoint import read_whole, write_checkpoint
from ding_like.run.files import write_atomically, writing
from ding_like.run.options import current_options
from ding_like.run.plain_config import plain
from ding_like.run.saves import Saves
from ding_like.run.task_formats import upgraded_task

logger = logging.getLogger("ding_like")

_UNCHANGED: dict[str, Any] = {"attributes": {}, "digest": None}


class Checkpoints:
    """The run's `latest` and `best` checkpoints. A saver opens it in its `setup`, and closes it in its `close`."""

    def __init__(self, policy: Policy | Policies) -> None:
        self._policy, self._saves, self._best = policy, Saves(), -math.inf
        self._by_name: dict[str, Policy] = policy.by_name if isinstance(policy, Policies) else {}
        self._task: dict[str, Any] = _UNCHANGED
        """What the program had changed in the evaluator's envs at the last evaluation."""
        self.is_outdated = False
        """Whether `latest` has other settings than the run, or is from an earlier call of `task.run()`."""

    def open(self) -> None:
        self._lead = lead = task.lead
        self.is_outdated = lead.call_number > 0
        self._config, self._buffers = lead.record.config, lead.held(ReplayBuffer)
        self._own_env = not all(envs.is_named for envs in lead.held(EnvBatch))
        if lead.call_number:
            self._keep_end_of_call(lead.call_number - 1)

    def save_latest(self, ctx: Any) -> None:
        """Save the whole run. A large replay is written in the background."""
        self._saves.finish()
        self.is_outdated = False
        state = {
            **self._about,
            **{name: getattr(ctx, name, 0) for name in ("env_step", "train_iter", "env_episode")},
            **self._described(self._policy.learn_mode.state_dict(), getattr(ctx, "fixed_players", None)),
            "task": self._lead.state(),
            "before_script": self._lead.record.config_before_script,
        }
        weights = getattr(ctx, "weights", None)  # those of several policies are saved with the other kept fields
        if (
            isinstance(self._policy, Policy)
            and isinstance(weights, Snapshot)
            and not self._policy.learn_mode.has(weights)
        ):
            state["published"] = weights
        state["replays"] = [files.list_parts() for files in self._replays]
        self._saves.begin(self._lead.folder.checkpoint("latest"), state, self._replays)

    def save_weights(
        self, name: str, fields: dict[str, Any], score: float | None = None, rating: float | None = None
    ) -> None:
        """Save the policy of `fields["weights"]` alone, with any `env_step` and `train_iter` among the fields."""
        if isinstance(self._policy, Policy):
            state = _by_name(self._policy, fields["weights"])
        else:
            each = {key: _by_name(it, fields["weights"][key]) for key, it in self._by_name.items()}
            state = self._described({"policies": each}, fields.get("fixed_players"))
        state |= {} if rating is None else {"rating": rating}
        counters = {key: fields.get(key) for key in ("env_step", "train_iter")}
        write_checkpoint(self._lead.folder.checkpoint(name), {**self._about, **counters, "eval_return": score, **state})

    def save_if_best(self, sent: dict[str, Any], written: dict[str, Any]) -> None:
        """Take a section's reply, and save `best` if it holds a record score."""
        score = written.get("eval_value", -math.inf)
        if (played := written.get("eval_task")) is not None:
            # Up to format 3 the score was the sum of the rewards, also where a wrapper had recorded another.
            if played["digest"] != self._task["digest"] or (played["recorded"] and "recorded" not in self._task):
                self._retire_best()
                self._lead.record.restart_best(score if score > -math.inf else None)
            self._task = played
        rating = output.get("rating") if isinstance(output := written.get("eval_output"), dict) else None
        if (rank := score if rating is None else rating) > self._best and sent.get("weights") is not None:
            self._best = rank
            self.save_weights("best", sent, score, rating)  # those on the ticket: the learner may have trained on

    def check(self) -> None:
        """Raise the error of a save that has failed in the background."""
        self._saves.check()

    def close(self) -> None:
        """Wait for a save that runs in the background."""
        self._saves.finish()

    def restore(self, ctx: Any) -> dict[str, Any] | None:
        """Load the latest checkpoint and return the task's part of it, or None if there is no such checkpoint."""
        latest, best = self._read("latest"), None
        if latest is not None and latest["task"]["call"] > self._lead.call_number:
            return self._restore_past_call(ctx, latest)
        try:
            best = self._read("best")
        except UsageError as error:
            if latest is None:
                raise
            logger.warning("The next evaluation gives a new best checkpoint: %s", error)
        if best is not None:  # `best` may be newer than `latest`
            self._best, self._task = best["eval_return"], best.get("eval_task", _UNCHANGED)
            self._best = self._best if best.get("rating") is None else best["rating"]
            if self._scored_differently(best):
                self._retire_best()
        best_score = best["eval_return"] if best and min(self._best, best["eval_return"]) > -math.inf else None
        self._lead.record.restart_best(best_score)
        if latest is None:
            logger.warning("The run has no checkpoint yet, so it starts from its first step.")
            return None
        if len(latest["replays"]) != len(self._buffers):
            raise UsageError(
                f"the checkpoint has {len(latest['replays'])} replay(s), and this pipeline {len(self._buffers)}"
            )
        self._load_learner(ctx, latest)
        for files, listed in zip(self._replays, latest["replays"], strict=True):
            files.load(listed, current_options().drop_damaged_replay)
        logger.info("The run goes on from its checkpoint at %s steps.", f"{latest[clock_of(self._policy.cfg)[0]]:,}")
        state: dict[str, Any] = {**latest["task"], "config": latest["config"]}
        state["record"]["best_eval_return"] = best_score
        if self._scored_differently(latest):
            state["record"]["eval_return"] = None
            state["context"] |= {"last_eval_iter": -1, "last_eval_value": -math.inf}
        self.is_outdated = bool(differences(latest["config"], self._config))
        if self._lead.folder.checkpoint(f"end-of-call-{state['call']}").exists():  # the script had gone on from there
            state["concluded"] = False
        state["finish"] &= not self.is_outdated
        return state

    def _load_learner(self, ctx: Any, saved: dict[str, Any]) -> None:
        self._policy.learn_mode.load_state_dict(saved)
        ctx.weights = saved.get("published", self._policy.learn_mode.snapshot())

    def _restore_past_call(self, ctx: Any, latest: dict[str, Any]) -> dict[str, Any]:
        """Give the script what this call of `task.run()` ended with, for its code before the next call."""
        saved = self._read(f"end-of-call-{self._lead.call_number}") or latest
        self._load_learner(ctx, saved)
        return {**saved["task"], "summary": self._policy.learn_mode.facts()}

    def _keep_end_of_call(self, number: int) -> None:
        latest, kept = (self._lead.folder.checkpoint(name) for name in ("latest", f"end-of-call-{number}"))
        if latest.exists() and not kept.exists():
            write_atomically(kept, latest.read_bytes())

    def _scored_differently(self, saved: dict[str, Any]) -> bool:
        """Whether the checkpoint was evaluated on another task, or with another kind of score."""
        if "eval_task" not in saved and self._config["env"]["score_key"]:  # up to format 3, rewards stood in for it
            return True
        return _evaluated_task(saved["config"], self._own_env) != _evaluated_task(self._config, self._own_env)

    def _retire_best(self) -> None:
        """Rename the best checkpoint and forget its score, which does not apply to the current evaluation task."""
        self._best, path = -math.inf, self._lead.folder.checkpoint("best")
        if path.exists():
            names = (self._lead.folder.checkpoint(f"best-task-{number}") for number in itertools.count(1))
            with writing(path):
                kept = path.rename(next(name for name in names if not name.exists()))
            logger.info("The evaluator's task has changed, so `best` starts afresh. The old one is now %s.", kept.name)

    def _described(self, state: dict[str, Any], opponents: Any) -> dict[str, Any]:
        """Add what it takes to build each of several policies again, and the other runs' that play beside them."""
        for name, policy in self._by_name.items():
            config = plain(policy.cfg) | {"run_dir": None}
            state["policies"][name] |= {"config": config, "spaces": describe(policy.spaces), "own_module": policy.own}
        return state | {"runs": opponents["runs"] if opponents else {}} if self._by_name else state

    @property
    def _about(self) -> dict[str, Any]:
        own = {"own_module": getattr(self._policy, "own", None), "own_env": self._own_env, "eval_task": self._task}
        return {"config": {**self._config, "run_dir": None}, "spaces": describe(self._policy.spaces), **own}

    @cached_property
    def _replays(self) -> list[ReplayFiles]:
        home = self._lead.folder.checkpoint("latest").parent
        return [ReplayFiles(buffer, home / f"replay-{place}") for place, buffer in enumerate(self._buffers)]

    def _read(self, which: str) -> dict[str, Any] | None:
        if not self._lead.folder.checkpoint(which).exists():
            return None
        saved = read_whole(self._lead.folder.checkpoint(which))
        saved["config"] = upgraded(saved["config"])
        if "task" in saved:
            saved["task"] = upgraded_task(saved["task"])
        refuse_changes(saved["config"], self._config)
        if saved["own_env"] and not self._own_env:
            raise UsageError("the run's env came from a function in its script. Resume it with its --main.")
        then, now = spaces_from(saved["spaces"]), spaces_from(self._about["spaces"])
        if not then.fits(now):
            raise ConfigError(f"the run that this resumes had an env with {then}, and this one has {now}")
        for name, policy in self._by_name.items():
            refuse_changes(saved["policies"][name]["config"], plain(policy.cfg))
        if then.normalized != now.normalized:
            raise ConfigError("the env has other normalising wrappers than in the run that this resumes")
        return saved


def _by_name(policy: Policy, weights: Snapshot) -> dict[str, Any]:
    statistics = {key: weights.data[key] for key in ["normalizer"] if key in weights.data}
    return {"model": policy.learn_mode.weights.by_name(weights.data), **statistics}


def _evaluated_task(config: dict[str, Any], own_env: bool) -> str:
    env, settings = config["env"], config["eval"]
    scoring = env.get("score_key"), settings.get("sample", False), settings["max_episode_steps"]
    # A script's own env function may read `user`. As JSON, a tuple equals a list.
    parts = env["kwargs"] | env["eval_kwargs"], scoring, config["user"] if own_env else None
    opponents = (config.get("agents", {}).get("self_play") or {}).get("opponents")
    return json.dumps([parts, opponents], sort_keys=True)
