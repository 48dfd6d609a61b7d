"""A `BaseEnv` as a Gymnasium env. It runs in env workers, so it imports no torch."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from ding_like.compat.envs import SCORE, TIME_LIMIT, BaseEnv, DingEnvWrapper
from ding_like.envs.contract import number
from ding_like.envs.legacy import converted_space
from ding_like.errors import ConfigError

_SEEDS = 2**30
"""Envs add to their seed, and some take no more than 31 bits."""


class Manner(NamedTuple):
    squashed: bool
    """Whether the policy's actions lie in -1 to 1. Either way the env gets them as they are, and scales them itself."""
    own_module: bool
    """Such a one expects observations as DI-engine collates them: in float32, and `[B]` in place of `[B, 1]`."""
    ignore_done: bool
    repeats: bool
    """Whether every episode has the same seed."""


class Adapter(gym.Env[Any, Any]):
    def __init__(self, make: Callable[[], Any], manner: Manner) -> None:
        env = make()
        self._env: Any = env if isinstance(env, BaseEnv) else DingEnvWrapper(env)
        self._manner, self._seed, self._score = manner, 0, 0.0
        takes_switch = "dynamic_seed" in inspect.signature(self._env.seed).parameters
        self._seeding = {"dynamic_seed": False} if takes_switch else {}
        obs, _ = self.reset(seed=0)  # many know their spaces only after it
        self.observation_space = _space_of(obs, self._declared("observation_space"), manner.own_module)
        if (actions := self._declared("action_space")) is None:
            raise ConfigError(f"{type(env).__name__} needs an action_space, by the end of its first reset()")
        if isinstance(actions, Box):
            bound = 1.0 if manner.squashed else np.inf
            actions = Box(-bound, bound, actions.shape)
        self.action_space, self._is_discrete = actions, isinstance(actions, Discrete)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # With a dynamic seed most envs draw it from numpy's global generator, and so depend on the layout.
        if seed is not None or not self._manner.repeats:
            self._seed = int(self.np_random.integers(_SEEDS))
        self._env.seed(self._seed, **self._seeding)
        self._score = 0.0
        return self._plain(self._env.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._env.step(np.array([action]) if self._is_discrete else action)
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

    def _plain(self, obs: Any) -> Any:
        if isinstance(obs, dict):  # an env without a mask often gives `action_mask` as None
            return {key: self._plain(obs[key]) for key in obs if obs[key] is not None}
        return np.reshape(obs, ()) if self._manner.own_module and np.shape(obs) == (1,) else obs

    def _declared(self, name: str) -> Any:
        with suppress(AttributeError, NotImplementedError):
            return converted_space(getattr(self._env, name))
        return None


def _space_of(obs: Any, declared: Any, floats: bool) -> Any:
    """DI-engine never looks at the observation space, so it counts only where it fits the observation."""
    if isinstance(obs, Mapping):
        parts = declared.spaces if isinstance(declared, Dict) else {}
        return Dict([(key, _space_of(obs[key], parts.get(key), floats)) for key in obs])
    if isinstance(obs, tuple) and isinstance(declared, gym.spaces.Tuple):
        return declared
    array = np.asarray(obs)
    fits = isinstance(declared, gym.Space) and declared.shape == array.shape and array.dtype.kind != "f"
    return declared if fits and not floats else Box(-np.inf, np.inf, array.shape)
