"""Envs written for `gym` 0.21 to 0.26, in either form of `step` and `reset`, as Gymnasium envs."""

import inspect
import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ding_like.envs.attributes import layers


def is_legacy(env: object) -> bool:
    """Whether `env` looks like a `gym` env.

    This checks attributes, as such envs often have no base class. It does not import `gym`.
    """
    needed = ("step", "reset", "observation_space", "action_space")
    return not isinstance(env, type | gym.Env | gym.vector.VectorEnv) and all(hasattr(env, name) for name in needed)


def legacy_spec(name: str) -> EnvSpec | None:
    """Return the spec that `gym` has for `name`, or None. This avoids `gym.make`, whose checker fails with numpy 2."""
    if find_spec("gym") is None:
        return None
    with redirect_stderr(io.StringIO()):  # gym prints that it is unmaintained
        registry = import_module("gym").envs.registry
    if (old := (registry if isinstance(registry, dict) else registry.env_specs).get(name)) is None:
        return None
    kwargs = getattr(old, "kwargs", None) or getattr(old, "_kwargs", {})
    creator = load_env_creator(old.entry_point) if isinstance(old.entry_point, str) else old.entry_point
    return EnvSpec(name, partial(_create, creator), max_episode_steps=old.max_episode_steps, kwargs=dict(kwargs))


def _create(creator: Any, /, **kwargs: Any) -> gym.Env[Any, Any]:
    env = creator(**kwargs)
    return env if isinstance(env, gym.Env) else LegacyEnv(env)


class LegacyEnv(gym.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = (
            converted_space(env.observation_space),
            converted_space(env.action_space),
        )
        *wrappers, self._innermost = layers(env)
        self._takes_seed = "seed" in inspect.signature(self._innermost.reset).parameters
        self._passes_seed = all(_accepts_seed(wrapper) for wrapper in wrappers)
        for wrapper in wrappers:
            if type(wrapper).__name__ == "PassiveEnvChecker":  # this wrapper fails with numpy 2
                wrapper.checked_reset = wrapper.checked_step = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        passed = {}
        if seed is not None and not self._takes_seed:
            getattr(self.env, "seed", lambda seed: None)(seed)
        elif seed is not None and self._passes_seed:
            passed["seed"] = seed
        elif seed is not None:
            self._innermost.reset(seed=seed)
        result = self.env.reset(**passed)
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        if len(result := self.env.step(action)) != 4:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        # An observation may itself be a pair that ends in a dict.
        space = self.observation_space
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and last.spaces.keys() <= result[1].keys())


def _accepts_seed(env: Any) -> bool:
    return any(
        it.name == "seed" or it.kind is it.VAR_KEYWORD for it in inspect.signature(env.reset).parameters.values()
    )


def converted_space(old: Any) -> Any:
    """Convert a `gym` space to Gymnasium's. A space without a counterpart is returned as it is, and refused later."""
    kinds = {kind.__name__ for kind in type(old).__mro__}
    if isinstance(old, gym.Space):
        return old
    if "Box" in kinds:
        return spaces.Box(old.low, old.high, old.shape, old.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(old.n, start=getattr(old, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(old.nvec, old.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(old.n)
    if "Dict" in kinds:
        return spaces.Dict([(key, converted_space(part)) for key, part in old.spaces.items()])
    return spaces.Tuple(map(converted_space, old.spaces)) if "Tuple" in kinds else old
