"""Asks a goal env, as Gymnasium-Robotics defines one, what a step would have given under another goal."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple
from numpy.typing import NDArray

from ding_like.envs.attributes import get_attribute, has_attribute
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError, RunError
from ding_like.values.tree import Tree

_KEYS = ("achieved_goal", "desired_goal")


class GoalEnv:
    """Calls an env's `compute_reward` and `compute_terminated` on batches, once `open` has given it the env."""

    def __init__(self, spaces: Spaces) -> None:
        space = spaces.observation
        if not (isinstance(space, Dict) and space.keys() >= set(_KEYS)):
            raise ConfigError(
                "replay.hindsight needs a goal env, whose observation is a Dict with achieved_goal and desired_goal, "
                f"but this env's is {space!r:.200}"
            )
        achieved, desired = (space[key] for key in _KEYS)
        if isinstance(achieved, Dict | Tuple) or (type(achieved), achieved.shape) != (type(desired), desired.shape):
            raise ConfigError(
                "replay.hindsight puts an achieved_goal in the place of the desired_goal, so each must be one array, "
                f"of the same kind and shape, but they are {achieved!r:.100} and {desired!r:.100}"
            )
        self._dtype, self._env = achieved.dtype, None

    def open(self, env: Any) -> None:
        self._env = env
        plain = next(iter(getattr(env.unwrapped, "envs", ())), env) if hasattr(env, "num_envs") else env
        if not has_attribute(plain, "compute_reward"):
            raise ConfigError(
                "replay.hindsight needs the reward for other goals, but the env has no method "
                "compute_reward(achieved_goal, desired_goal, info)"
            )
        self._reward = _Method(plain, "compute_reward", self._dtype)
        offers_ends = has_attribute(plain, "compute_terminated")
        self._terminated = _Method(plain, "compute_terminated", self._dtype) if offers_ends else None

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def rewards(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any]:
        """Each argument, and each leaf of `info`, is `[B, ...]`."""
        try:
            return self._reward(achieved, desired, info)
        except NotImplementedError:
            raise RunError("replay.hindsight needs the env's compute_reward, which is not implemented") from None

    def terminations(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[Any] | None:
        """None if the env does not say."""
        with suppress(NotImplementedError):
            return None if self._terminated is None else self._terminated(achieved, desired, info) != 0
        self._terminated = None
        return None


class _Method:
    """Calls a method row by row, until a trial has shown that it gives the same for a whole batch."""

    def __init__(self, env: Any, name: str, dtype: Any) -> None:
        self._call: Callable[..., Any] = get_attribute(env, name)
        self._name, self._dtype = name, dtype
        self._takes_batches: bool | None = None

    def __call__(self, achieved: NDArray[Any], desired: NDArray[Any], info: Tree) -> NDArray[np.float32]:
        infos = np.full(len(achieved), {}, object)
        if info:
            infos[:] = [dict(zip(info, values, strict=True)) for values in zip(*info.values(), strict=True)]
        try:
            values = self._in_the_right_form((achieved, desired), infos)
        except NotImplementedError:
            raise
        except Exception as error:
            key = next((it for it in (error, error.__context__) if isinstance(it, KeyError)), None)
            raise RunError(
                f"the env's {self._name} failed on the key {key}. If that is a number in the step's `info`, name it in "
                "env.step_info_keys, so that the replay keeps it."
                if key
                else f"replay.hindsight asks the env's {self._name} for a number for each goal, and got {error!r}"
            ) from error
        if not (is_finite := np.isfinite(values)).all():
            row = is_finite.argmin()
            raise RunError(
                f"the env's {self._name} gave {values[row]} for the achieved goal {achieved[row]} and the desired goal "
                f"{desired[row]}. Under replay.hindsight the two are often equal."
            )
        return values

    def _in_the_right_form(self, goals: tuple[NDArray[Any], ...], infos: NDArray[Any]) -> NDArray[np.float32]:
        if self._takes_batches:
            return self._at_once(goals, infos)
        try:
            results = list(map(self._call, *(it.astype(self._dtype) for it in goals), infos))
            each = np.array(results, np.float32).reshape(len(infos))
        except Exception:  # it may take nothing but batches
            together, self._takes_batches = self._at_once(goals, infos), True
            return together
        if self._takes_batches is None:
            with suppress(Exception):
                if np.allclose(together := self._at_once(goals, infos), each, 1e-5, 1e-6):
                    # A formula that mixes the rows may be right by chance while they agree.
                    self._takes_batches = True if (each != each[0]).any() else None
                    return together
            self._takes_batches = False
        return each

    def _at_once(self, goals: tuple[NDArray[Any], ...], infos: NDArray[Any]) -> NDArray[np.float32]:
        return np.array(self._call(*(it.astype(self._dtype) for it in goals), infos), np.float32).reshape(len(infos))
