"""A `BaseEnv` as a Gymnasium env. It runs in env workers, so it imports no torch."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from ding_like.compat.envs import SCORE, TIME_LIMIT, BaseEnv, DingEnvWrapper
from ding_like.compat.hybrid_actions import ARGS, TYPE, hybrid_parts
from ding_like.envs.adapters.legacy_gym import converted_space
from ding_like.envs.contract import number
from ding_like.errors import ConfigError

_SEEDS = 2**30
"""Envs add to their seed, and some take no more than 31 bits."""


@dataclass
class Manner:
    squashed: bool
    """Whether the policy's actions lie in -1 to 1. Either way the env gets them as they are, and scales them itself."""
    ignore_done: bool = False
    repeats: bool = False
    """Whether every episode has the same seed."""
    spaces: tuple[Any, Any] | None = None
    """The spaces of a throwaway env. Many envs know theirs only after a reset, and some keep that reset's seed."""


def native_env(env_fn: Callable[[], Any], policy_type: str) -> gym.Env[Any, Any]:
    """The `BaseEnv` of `env_fn` as the Gymnasium env that such a policy acts in, for `ditask eval --env`."""
    manner = Manner(squashed=policy_type in ("sac", "td3"))
    with Adapter(env_fn, manner) as throwaway:
        manner.spaces = throwaway.observation_space, throwaway.action_space
    return Adapter(env_fn, manner)


class Adapter(gym.Env[Any, Any]):
    def __init__(self, make: Callable[[], Any], manner: Manner) -> None:
        env = make()
        self._env: Any = env if isinstance(env, BaseEnv) else DingEnvWrapper(env)
        self._manner, self._seed, self._score = manner, 0, 0.0
        takes_switch = "dynamic_seed" in inspect.signature(self._env.seed).parameters
        self._seeding = {"dynamic_seed": False} if takes_switch else {}
        self.observation_space, self.action_space = manner.spaces or (
            _space_of(self._begin(), self._declared("observation_space")),
            self._actions(),
        )
        self._is_discrete = isinstance(self.action_space, Discrete)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # With a dynamic seed most envs draw it from numpy's global generator, and so depend on the layout.
        if seed is not None or not self._manner.repeats:
            self._seed = int(self.np_random.integers(_SEEDS))
        obs = self._begin()
        if seed is not None and (own := self._actions()) != self.action_space:
            raise ConfigError(f"one env of a manager has the actions {own}, and its first {self.action_space}")
        return obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._is_discrete:
            action = np.array([action])
        elif isinstance(action, dict):
            action = {TYPE: np.array([action[TYPE]]), ARGS: action[ARGS]}
        result = self._env.step(action)
        if not isinstance(result, tuple) or len(result) != 4:
            raise ConfigError(f"{type(self._env).__name__}.step must return BaseEnvTimestep(obs, reward, done, info)")
        obs, reward, done, info = result
        if (info := info or {}).get("abnormal"):
            raise RuntimeError("its step has info['abnormal'] set")
        self._score += (reward := number(reward, "reward"))
        if not done:
            return self._plain(obs), reward, False, False, info
        is_cut = self._manner.ignore_done or bool(info.get(TIME_LIMIT))
        return self._plain(obs), reward, not is_cut, is_cut, {SCORE: self._score, **info}

    def close(self) -> None:
        self._env.close()

    def _begin(self) -> Any:
        self._env.seed(self._seed, **self._seeding)
        self._score, obs = 0.0, self._env.reset()
        if isinstance(obs, tuple) and not isinstance(self._declared("observation_space"), Tuple):
            raise ConfigError(f"{type(self._env).__name__}.reset must return the observation alone, not a tuple")
        return self._plain(obs)

    def _actions(self) -> Any:
        if (actions := self._declared("action_space")) is None:
            raise ConfigError(f"{type(self._env).__name__} needs an action_space, by the end of its first reset()")
        bound = 1.0 if self._manner.squashed else np.inf
        if isinstance(actions, Dict | Tuple):
            choice, args = hybrid_parts(actions)
            return Dict([(TYPE, choice), (ARGS, Box(-bound, bound, args.shape))])
        return Box(-bound, bound, actions.shape) if isinstance(actions, Box) else actions

    def _plain(self, obs: Any) -> Any:
        if isinstance(obs, dict):  # an env without a mask often gives `action_mask` as None
            return {key: self._plain(obs[key]) for key in obs if obs[key] is not None}
        return obs

    def _declared(self, name: str) -> Any:
        with suppress(AttributeError, NotImplementedError):
            return converted_space(getattr(self._env, name))
        return None


def _space_of(obs: Any, declared: Any) -> Any:
    """Infer the space from an observation. DI-engine ignores the declared space, so that is used only where it fits."""
    if isinstance(obs, Mapping):
        parts = declared.spaces if isinstance(declared, Dict) else {}
        return Dict([(key, _space_of(obs[key], parts.get(key))) for key in obs])
    if isinstance(obs, tuple) and isinstance(declared, Tuple):
        return declared
    array = np.asarray(obs)
    fits = isinstance(declared, gym.Space) and declared.shape == array.shape and array.dtype.kind != "f"
    return declared if fits else Box(-np.inf, np.inf, array.shape)
