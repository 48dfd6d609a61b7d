"""Builds the native config and policy for a DI-engine script.

A script names its settings in several calls, and its policy before any env is known. So the native config is compiled
with the policy and completed by the middleware, and the native policy is built with the first envs.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from easydict import EasyDict
from gymnasium.spaces import Dict

from ding_like.compat.adapter import Adapter, Manner
from ding_like.compat.checking import checked, flattened
from ding_like.compat.managers import BaseEnvManagerV2
from ding_like.compat.models import Template, network_of
from ding_like.compat.notices import notice
from ding_like.compat.translation import notice_differences, translated
from ding_like.config import compile_config
from ding_like.config.open_keys import close_all
from ding_like.config.resolve import resolve
from ding_like.envs import EnvBatch, make_envs
from ding_like.errors import ConfigError, PipelineError
from ding_like.policy import Policy
from ding_like.run.options import STORED, current_options
from ding_like.values.tree import nested

_FROM_MANAGERS = ("env.collector_env_num", "env.evaluator_env_num")


class Experiment:
    _latest: ClassVar["Experiment | None"] = None

    def __init__(self, given: dict[str, Any], kind: type[Policy], model: torch.nn.Module) -> None:
        self.given = given
        self._kind, self._model, self._parts = kind, model, network_of(model, given["policy.type"])
        self._policy: Policy | None = None
        layers = model.settings if isinstance(model, Template) else {}
        config = {"algo": kind.name, **nested(translated(given)), "model": layers}
        notice_differences(given)
        with torch.random.fork_rng(devices=[]):  # the script has seeded it as it likes
            self.cfg: Any = compile_config(config)
            close_all(self.cfg)  # the defaults are DI-engine's, whatever the spaces
        self.cfg.run_dir, self._flagged = given["exp_name"], _flagged(config)
        self.set("eval.every", self.env_steps(given["policy.eval.evaluator.eval_freq"]))
        self.set("checkpoint.every", self.env_steps(given["policy.learn.learner.hook.save_ckpt_after_iter"]))
        self.set("log.every", self.env_steps(given["policy.learn.learner.hook.log_show_after_iter"]))
        if period := given.get("policy.learn.target_update_freq"):
            self.set("learn.target_update", max(round(period * self.cfg.collect.n_sample / self._updates), 1))
        if theta := given.get("policy.learn.target_update_theta"):
            # The target moves once an iteration, as far as DI-engine's does in that many gradient steps.
            self.set("learn.target_update", 1)
            self.set("learn.tau", 1 - (1 - theta) ** self._updates)
        self.needs_eps, self.random_steps = kind.needs_eps, 0
        Experiment._latest = self

    @classmethod
    def latest(cls, middleware: str) -> "Experiment":
        """Return the most recent experiment, for middleware that take no policy in DI-engine."""
        if cls._latest is None:
            raise PipelineError(f"build the policy before {middleware}")
        return cls._latest

    def confirm(self, cfg: Any) -> "Experiment":
        """Raise if a middleware's `cfg` differs from the config that was translated, and otherwise return self."""
        for name, value in checked(cfg).items():
            if value != self.given.get(name) and name not in _FROM_MANAGERS:
                raise ConfigError(f"{name} has changed since the policy was built. Change it before that.")
        return self

    def set(self, key: str, value: Any) -> None:
        """Set a native key, unless a `ditask` flag has set it."""
        if not any(flag == key or flag.startswith(f"{key}.") for flag in self._flagged):
            section, _, name = key.rpartition(".")
            (self.cfg[section] if section else self.cfg)[name] = value

    def env_steps(self, gradient_steps: int) -> int:
        """Return the env steps of the whole iterations that are needed for `gradient_steps` updates."""
        return int(math.ceil(gradient_steps / self._updates) * self.cfg.collect.n_sample)

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise PipelineError(
                "the policy learns its spaces from StepCollector or interaction_evaluator, so make one of them first. "
                "Every node must make all the middleware, whatever its role."
            )
        return self._policy

    def envs(self, manager: BaseEnvManagerV2, collects: bool) -> EnvBatch:
        if not isinstance(manager, BaseEnvManagerV2):
            raise PipelineError(f"the envs come in a BaseEnvManagerV2 or SubprocessEnvManagerV2, not {manager!r:.80}")
        cfg, count = self.cfg, manager.env_num
        if manager.first_seed not in (None, cfg.seed):
            notice(f"An env manager's seed({manager.first_seed})", "envs take their seeds from compile_config(seed=).")
        self.set("env.num" if collects else "env.eval_num", count)
        own = {key: value for key, value in manager.settings.items() if key not in self._flagged}
        if collects:
            cfg.collect.n_sample = math.ceil(cfg.collect.n_sample / cfg.env.num) * cfg.env.num
            cfg.env.update(nested(own).get("env", {}))
        manner = Manner(
            squashed=self._kind.has_q_critic,
            ignore_done=self.given["policy.learn.ignore_done"],
            repeats=collects and not manager.dynamic_seed,
        )
        settings = EasyDict(seed=cfg.seed, env={**cfg.env, **nested(own).get("env", {})})
        envs = make_envs(settings, [partial(Adapter, fn, manner) for fn in manager.env_fn])[not collects]
        manner.spaces = envs.spaces.observation, envs.spaces.action
        self._build_policy(envs)
        return envs

    def _build_policy(self, envs: EnvBatch) -> None:
        if self._policy is not None:
            if not self._policy.spaces.fits(envs.spaces):
                raise ConfigError(f"one env manager has {self._policy.spaces}, and the other {envs.spaces}")
            return
        if isinstance(self._model, Template):
            self._model.check(envs.spaces)
        named, is_hybrid = self.given.get("policy.action_space"), isinstance(envs.spaces.action, Dict)
        if (named == "continuous" and envs.spaces.choices) or (named and is_hybrid != (named == "hybrid")):
            raise ConfigError(f"policy.action_space is {named!r}, but the env has {envs.spaces.action}")
        if self.given["policy.type"] == "discrete_sac" and self.given["policy.learn.target_entropy"] is None:
            self.set("learn.target_entropy", -float(math.prod(envs.spaces.choices)))  # DI-engine's default
        self._policy = self._kind(self.cfg, envs.spaces, **self._parts)
        if isinstance(self._model, Template):
            self._model.network = self._policy.model

    @property
    def _updates(self) -> int:
        """The number of gradient steps in one iteration."""
        learn = self.cfg.learn
        if self._kind.off_policy:
            return int(learn.updates)
        return int(learn.epochs * math.ceil(self.cfg.collect.n_sample / (learn.batch_size or math.inf)) or learn.epochs)


def _flagged(config: Mapping[str, Any]) -> set[str]:
    """Return the native keys that `ditask`'s flags set. Of a resumed run's stored config, only changed keys count."""
    keys: set[str] = set()
    for source, layer in current_options().overrides:
        own = flattened(resolve(config, [])) if source == STORED else {}
        keys |= {key for key, value in flattened(layer).items() if key not in own or own[key] != value}
    return keys
