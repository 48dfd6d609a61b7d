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
        goals, infos = (achieved, desired), np.full(len(achieved), {}, object)
        if info:
            infos[:] = [dict(zip(info, values, strict=True)) for values in zip(*info.values(), strict=True)]
        if self._takes_batches:
            return self._at_once(goals, infos)
        each = self._row_by_row(goals, infos)
        if self._takes_batches is None:
            with suppress(Exception):
                if np.allclose(together := self._at_once(goals, infos), each, 1e-5, 1e-6):
                    # One number for the whole batch may be right by chance while the rows agree.
                    self._takes_batches = True if np.ptp(each) else None
                    return together
            self._takes_batches = False
        return each

    def _at_once(self, goals: tuple[NDArray[Any], ...], infos: NDArray[Any]) -> NDArray[np.float32]:
        result = np.array(self._call(*(it.astype(self._dtype) for it in goals), infos), np.float32)
        return np.full(len(infos), result) if not result.ndim else result.reshape(len(infos))

    def _row_by_row(self, goals: tuple[NDArray[Any], ...], infos: NDArray[Any]) -> NDArray[np.float32]:
        try:
            results = list(map(self._call, *(it.astype(self._dtype) for it in goals), infos))
        except KeyError as error:
            raise RunError(
                f"the env's {self._name} failed on the key {error}. If that is a number in the step's `info`, name it "
                "in env.step_info_keys, so that the replay keeps it."
            ) from error
        except NotImplementedError:
            raise
        except Exception as error:
            with suppress(Exception):  # it may take nothing but batches
                self._takes_batches, together = True, self._at_once(goals, infos)
                return together
            raise RunError(f"replay.hindsight calls the env's {self._name}, which raised {error!r}") from error
        with suppress(TypeError, ValueError):
            if np.isfinite(values := np.array(results, np.float32).reshape(len(infos))).all():
                return values
        raise RunError(f"the env's {self._name} must give a finite number for each goal, but gave {results!r:.80}")
