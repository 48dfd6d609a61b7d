"""The stock middleware, with DI-engine's arguments. Those that count gradient steps become native keys in env steps."""

import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ding_like.compat.buffers import DequeBuffer, PriorityExperienceReplay
from ding_like.compat.checking import valid
from ding_like.compat.config import run_folder
from ding_like.compat.experiment import Experiment
from ding_like.compat.managers import BaseEnvManagerV2
from ding_like.compat.notices import NO_VIDEO, notice, say
from ding_like.compat.policies import experiment_of
from ding_like.config.schema import NO_LIMIT, Count, CountOrZero
from ding_like.errors import ConfigError, PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.run.files import write_atomically, writing


class StepCollector(stock.StepCollector):
    """Its first `random_collect_size` steps are at random, and training waits for them."""

    def __init__(self, cfg: Any, policy: object, env: BaseEnvManagerV2, random_collect_size: int = 0) -> None:
        experiment = experiment_of(policy).confirm(cfg)
        envs, native = experiment.envs(env, collects=True), experiment.cfg
        experiment.random_steps = steps = valid("random_collect_size", random_collect_size, CountOrZero)
        if experiment.policy.off_policy:
            experiment.set("replay.warmup", min(max(steps, native.learn.batch_size), native.replay.size))
        elif steps:
            raise ConfigError("PPO learns only from its own actions, so leave random_collect_size out")
        if experiment.given["policy.random_collect_size"] and not steps:
            notice("policy.random_collect_size", "as in DI-engine, only StepCollector's argument of that name counts.")
        super().__init__(native, experiment.policy.collect_mode, envs)
        self.needs_copies = type(self) is not StepCollector


class interaction_evaluator(stock.interaction_evaluator):
    """Evaluates every `eval_freq` gradient steps, and ends the run at `env.stop_value`."""

    def __init__(self, cfg: Any, policy: object, env: BaseEnvManagerV2, render: bool = False) -> None:
        if render:
            notice("interaction_evaluator's render", NO_VIDEO)
        experiment = experiment_of(policy).confirm(cfg)
        envs = experiment.envs(env, collects=False)
        super().__init__(experiment.cfg, experiment.policy.eval_mode, envs)

    def due(self, ctx: Any) -> bool:
        # While the replay warms up there are no gradient steps to count.
        return ctx.train_iter > 0 and super().due(ctx)

    def on_run_resume(self, ctx: Any) -> None:
        if ctx.train_iter > 0:
            super().on_run_resume(ctx)

    def __call__(self, ctx: Any) -> None:
        super().__call__(ctx)
        ctx.eval_output["episode_return"] = ctx.eval_value
        say(f"Evaluation after {ctx.train_iter:,} updates and {ctx.env_step:,} steps: return {ctx.eval_value:.5g}")


def gae_estimator(cfg: Any, policy: object, buffer_: object = None) -> stock.gae_estimator:
    """Turns the rollout into `ctx.train_data`."""
    if buffer_ is not None:
        raise PipelineError(
            "gae_estimator takes no buffer, since off-policy PPO is not supported. Use multistep_trainer."
        )
    experiment = experiment_of(policy).confirm(cfg)
    return stock.gae_estimator(experiment.cfg, experiment.policy.learn_mode)


class multistep_trainer(stock.multistep_trainer):
    """PPO's epochs. Its losses are logged every `log_freq` gradient steps."""

    def __init__(self, policy: object, log_freq: int | None = None) -> None:
        self._experiment = experiment = experiment_of(policy)
        _log_every(experiment, "log_freq", log_freq)
        super().__init__(experiment.cfg, experiment.policy.learn_mode)

    def __call__(self, ctx: Any) -> None:
        given = self._experiment.given
        if iterations := given.get("policy.learn.lr_scheduler.epoch_num"):
            fall = (1 - given["policy.learn.lr_scheduler.min_lr_lambda"]) * min(ctx.total_step / iterations, 1)
            self._experiment.set("learn.learning_rate", given["policy.learn.learning_rate"] * (1 - fall))
        super().__call__(ctx)
        _heed_budget(self.cfg, ctx)


class eps_greedy_handler(stock.eps_greedy_handler):
    """Lowers `eps` over `policy.other.eps.decay` env steps, exponentially or in a line."""

    def __new__(cls, cfg: Any) -> Any:
        experiment = Experiment.latest("eps_greedy_handler").confirm(cfg)
        if "policy.other.eps.decay" not in experiment.given:
            raise PipelineError(f"{experiment.given['policy.type']} has no eps, so leave eps_greedy_handler out")
        # Rainbow and discrete SAC explore in their own ways, and the policy has given a notice of that.
        return super().__new__(cls) if experiment.needs_eps else task.void()

    def __init__(self, cfg: Any) -> None:
        self._experiment = Experiment.latest("eps_greedy_handler")
        super().__init__(self._experiment.cfg)

    def __call__(self, ctx: Any) -> None:
        given, eps = self._experiment.given, self.cfg.collect.eps
        passed = ctx.env_step / given["policy.other.eps.decay"]
        left = math.exp(-passed) if given["policy.other.eps.type"] == "exp" else max(1 - passed, 0)
        is_random = ctx.env_step < self._experiment.random_steps
        ctx.collect_kwargs["eps"] = 1.0 if is_random else eps.end + (eps.start - eps.end) * left


def data_pusher(cfg: Any, buffer_: DequeBuffer, group_by_env: bool | None = None) -> stock.data_pusher:
    """Adds each rollout to the buffer, as transitions of `policy.nstep` steps."""
    experiment = Experiment.latest("data_pusher").confirm(cfg)
    if group_by_env and experiment.given["policy.type"] != "r2d2":
        raise PipelineError("group_by_env is for R2D2, which trains on sequences. Leave it out.")
    return stock.data_pusher(experiment.cfg, buffer_)


class OffPolicyLearner(stock.OffPolicyLearner):
    """Makes `update_per_collect` gradient steps an iteration."""

    def __init__(
        self, cfg: Any, policy: object, buffer_: DequeBuffer, reward_model: object = None, log_freq: int | None = None
    ) -> None:
        if reward_model is not None:
            raise PipelineError("reward_model is not supported. Change ctx.trajectories in a middleware instead.")
        if not isinstance(buffer_, DequeBuffer):
            raise PipelineError(f"OffPolicyLearner takes one DequeBuffer, not a {type(buffer_).__name__}")
        self._experiment = experiment = experiment_of(policy).confirm(cfg)
        if not experiment.policy.off_policy:
            raise PipelineError("OffPolicyLearner is for the algorithms with a replay. For PPO use multistep_trainer.")
        _log_every(experiment, "log_freq", log_freq)
        self._by_priority, buffer_.is_in_use = _priorities(experiment.given, buffer_), True
        experiment.set("replay.size", buffer_.size)
        experiment.set("replay.warmup", min(experiment.cfg.replay.warmup, buffer_.size))
        experiment.set("replay.prioritized", experiment.given["policy.priority"] or buffer_.priorities is not None)
        experiment.set("replay.alpha", self._by_priority.alpha)
        self._set_beta(0)
        super().__init__(experiment.cfg, experiment.policy.learn_mode, buffer_)

    def __call__(self, ctx: Any) -> None:
        if self.cfg.replay.prioritized:
            self._set_beta(ctx.train_iter)
        super().__call__(ctx)
        _heed_budget(self.cfg, ctx)

    def _set_beta(self, train_iter: int) -> None:
        it = self._by_priority
        beta = it.beta + (1 - it.beta) * (min(train_iter / it.steps, 1) if it.steps else 0)
        self._experiment.set("replay.beta", beta if it.has_weights else 0.0)


class CkptSaver(stock.CkptSaver):
    """Makes `save_dir` the run folder. It keeps the latest checkpoint and the best."""

    def __init__(self, policy: object, save_dir: str, train_freq: int | None = None, save_finish: bool = True) -> None:
        experiment, folder = experiment_of(policy), Path(save_dir)
        folder = folder.parent if folder.name == "ckpt" else folder
        if folder != Path(experiment.cfg.run_dir):
            experiment.cfg.run_dir = run_folder(str(folder))
        if train_freq:
            experiment.set("checkpoint.every", experiment.env_steps(valid("train_freq", train_freq, Count)))
        if not save_finish:
            notice("save_finish=False", "a run always ends with a save.")
        super().__init__(experiment.cfg, experiment.policy)


def online_logger(record_train_iter: bool = False, train_show_freq: int | None = None) -> stock.online_logger:
    """Shows progress. The losses are logged every `train_show_freq` gradient steps."""
    experiment = Experiment.latest("online_logger")
    if record_train_iter:
        notice("record_train_iter", "each row of metrics.jsonl has train_iter.")
    _log_every(experiment, "train_show_freq", train_show_freq)
    return stock.online_logger(experiment.cfg)


class termination_checker(stock.termination_checker):
    """Ends the run after so many env steps or gradient steps."""

    def __init__(self, max_env_step: float | None = None, max_train_iter: float | None = None) -> None:
        experiment = Experiment.latest("termination_checker")
        experiment.set("max_env_step", _limit("max_env_step", max_env_step))
        self._max_train_iter = _limit("max_train_iter", max_train_iter)
        super().__init__(experiment.cfg)

    def __call__(self, ctx: Any) -> Iterator[None]:
        yield from super().__call__(ctx)
        if ctx.train_iter >= self._max_train_iter:
            task.finish = True


@tag(Role.LEARNER)
class final_ctx_saver:
    """At the end, writes the counters and the last score as `result.pkl` in the folder `name`."""

    def __init__(self, name: str) -> None:
        self._path = Path(name, "result.pkl").expanduser()

    def due(self, ctx: Any) -> bool:
        return False

    def due_at_end(self, ctx: Any) -> bool:
        return True

    def __call__(self, _: Any) -> Iterator[None]:
        yield  # wait for the last evaluation, wherever the evaluator is in the pipeline
        ctx = task.ctx
        names = ("total_step", "train_iter", "last_eval_iter", "env_step", "env_episode")
        result = {name: getattr(ctx, name) for name in names if ctx.has_attr(name)}
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, pickle.dumps({**result, "eval_value": ctx.last_eval_value}))


def _heed_budget(cfg: Any, ctx: Any) -> None:
    """End the run at `max_env_step`, so that `--set max_env_step` also ends scripts without a termination_checker."""
    if ctx.env_step >= cfg.max_env_step:
        task.finish = True


def _log_every(experiment: Experiment, name: str, gradient_steps: int | None) -> None:
    if gradient_steps is not None:
        experiment.set("log.every", experiment.env_steps(valid(name, gradient_steps, Count)))


def _limit(name: str, count: float | None) -> int:
    return NO_LIMIT if count in (None, math.inf) else max(int(valid(name, count, CountOrZero)), 1)


def _priorities(given: dict[str, Any], buffer: DequeBuffer) -> PriorityExperienceReplay:
    """The buffer's own settings, or else the config's. A policy with `priority` decides on the weights."""
    settings = [given[f"policy.other.replay_buffer.{name}"] for name in ("alpha", "beta", "anneal_step")]
    own = buffer.priorities or PriorityExperienceReplay(buffer, True, *settings)
    has_weights = own.has_weights and (given.get("policy.priority_IS_weight", False) or not given["policy.priority"])
    return PriorityExperienceReplay(buffer, has_weights, own.alpha, own.beta, own.steps)
