"""The base of a script's own env, its registry, and a wrapper that gives a gym env the same manner."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
from easydict import EasyDict

from ding_like.compat.helpers import affine_transform
from ding_like.compat.hybrid_actions import TYPE, in_form_of
from ding_like.envs.factory import Recipe
from ding_like.errors import ConfigError, suggest
from ding_like.system.import_by_name import import_named

SCORE, TIME_LIMIT = "eval_episode_return", "TimeLimit.truncated"
_Class = TypeVar("_Class")


class BaseEnvTimestep(NamedTuple):
    """What `BaseEnv.step` gives. At an episode's end `info["eval_episode_return"]` is its score."""

    obs: Any
    reward: Any
    done: Any
    info: Any


class BaseEnv(ABC):
    """An env whose `reset()` gives only the observation. It has an `action_space` by the end of its first one."""

    def __init__(self, cfg: Any = None) -> None: ...  # noqa: B027

    @abstractmethod
    def reset(self) -> Any: ...

    @abstractmethod
    def step(self, action: Any) -> BaseEnvTimestep: ...

    def seed(self, seed: int, dynamic_seed: bool = True) -> None:  # noqa: B027
        """Called before each `reset`, with that episode's own seed."""

    def close(self) -> None: ...  # noqa: B027

    @staticmethod
    def create_collector_env_cfg(cfg: Any) -> list[Any]:
        return [cfg] * int(cfg.pop("collector_env_num"))

    @staticmethod
    def create_evaluator_env_cfg(cfg: Any) -> list[Any]:
        return [cfg] * int(cfg.pop("evaluator_env_num"))


class Registry(dict[str, Any]):
    """Env classes, by `create_config.env.type`."""

    def register(self, name: str, module: Any = None, force_overwrite: bool = False) -> Callable[[_Class], _Class]:
        """Return a decorator that registers a class. A name can be reused, since a node may import a script twice."""

        def add(kind: _Class) -> _Class:
            self[name] = kind
            return kind

        if module is not None:
            add(module)
        return add


ENV_REGISTRY = Registry()


def find_env_class(section: Mapping[str, Any]) -> Any:
    """Import `import_names`, and return the class registered for `type`, or None.

    DI-engine's own modules are skipped, since they would register only with DI-engine.
    """
    for name in section.get("import_names") or ():
        if name.partition(".")[0] not in ("ding", "dizoo"):
            import_named(name, "create_config.env.import_names")
    return ENV_REGISTRY.get(section.get("type", ""))


def get_vec_env_setting(cfg: Any) -> tuple[Any, list[Any], list[Any]]:
    """From `cfg.env`: the env's class, and a config for each of the collectors' envs and the evaluator's."""
    if (kind := find_env_class(cfg) or (DingEnvWrapper if "env_id" in cfg and "type" not in cfg else None)) is None:
        hint = suggest(str(cfg.get("type")), ENV_REGISTRY) or (
            " Register a BaseEnv with @ENV_REGISTRY.register, and name its module in import_names. "
            "For one of dizoo's, copy its file and change its imports."
        )
        raise ConfigError(f"create_config.env.type is {cfg.get('type')!r}, but no env has that name.{hint}")
    return kind, kind.create_collector_env_cfg(copy.deepcopy(cfg)), kind.create_evaluator_env_cfg(copy.deepcopy(cfg))


class DingEnvWrapper(BaseEnv):
    """A Gymnasium or gym env, or the one that `cfg.env_id` names. With `cfg.act_scale` it takes actions of -1 to 1."""

    def __init__(
        self,
        env: Any = None,
        cfg: Mapping[str, Any] | None = None,
        seed_api: bool = True,
        caller: str = "collector",
        is_gymnasium: bool = False,
    ) -> None:
        self._cfg = cfg = EasyDict(cfg)
        if env is None and not cfg.get("env_id"):
            raise ConfigError("DingEnvWrapper takes an env, or a cfg with env_id")
        inner = Recipe(cfg["env_id"], {}).make() if env is None else env
        wrappers = cfg.get("env_wrapper", "default")
        for wrapper in () if wrappers in ("default", "mujoco_default") else wrappers:
            if not callable(wrapper):
                raise ConfigError(
                    f"env_wrapper {wrappers!r:.80} is not supported. Give a list of functions of the env."
                )
            inner = wrapper(inner)
        self._env = _as_gymnasium(inner)
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space
        self._seed: int | None = None
        self._is_dynamic, self._score = True, 0.0

    def seed(self, seed: int, dynamic_seed: bool = True) -> None:
        self._seed, self._is_dynamic = seed, dynamic_seed

    def reset(self) -> Any:
        obs, _ = self._env.reset(seed=self._seed)
        self._seed, self._score = None if self._is_dynamic else self._seed, 0.0
        return obs

    def step(self, action: Any) -> BaseEnvTimestep:
        if isinstance(space := self.action_space, gym.spaces.Discrete):
            action = np.asarray(action).item()
        elif isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            if isinstance(action, Mapping) and TYPE in action:  # not from random_action(), which has the env's form
                action = in_form_of(space, action, bool(self._cfg.get("act_scale")))
        elif self._cfg.get("act_scale"):
            action = affine_transform(action, min_val=space.low, max_val=space.high)
        obs, reward, terminated, truncated, info = self._env.step(action)
        self._score += (reward := np.asarray(reward).item())
        if done := bool(terminated or truncated):
            info = {SCORE: self._score, **info, TIME_LIMIT: not terminated}
        reward = max(reward, -10) if self._cfg.get("rew_clip") else reward
        return BaseEnvTimestep(obs, np.array([reward], np.float32), done, info)

    def random_action(self) -> Any:
        action = self.action_space.sample()
        return action if isinstance(action, dict | tuple) else np.atleast_1d(action)

    def close(self) -> None:
        self._env.close()


class EvalEpisodeReturnWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Notes the sum of an episode's rewards as its score, whatever later wrappers make of them."""

    def __init__(self, env: Any) -> None:
        super().__init__(_as_gymnasium(env))
        self._score = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._score = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._score += np.asarray(reward).item()
        return obs, reward, terminated, truncated, {**info, SCORE: self._score} if terminated or truncated else info


def _as_gymnasium(env: Any) -> Any:
    return Recipe(None, {}, lambda: env).make()
