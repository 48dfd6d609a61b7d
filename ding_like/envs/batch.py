"""Several envs in this process, stepped together."""

import inspect
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ding_like.config.seeds import generator
from ding_like.config.sources import plain
from ding_like.envs.factory import Env, make_env
from ding_like.envs.spaces import Spaces, action_adapter
from ding_like.errors import ConfigError, RunError

_AS_IN = ", as in Gymnasium"


class Episode(NamedTuple):
    env: int
    score: float
    length: int


class Outcome(NamedTuple):
    """Where a step's results go, a row for each env. `next_obs` is the true final observation at an episode's end."""

    next_obs: NDArray[Any]
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


def make_envs(cfg: Any, env_fn: Callable[..., Env] | None = None) -> tuple["EnvBatch", "EnvBatch"]:
    """The collectors' envs and the evaluator's. They are built only on the nodes that step them.

    `env_fn(**cfg.env.kwargs)` takes the place of `cfg.env.id`.
    """
    kwargs = plain(cfg.env.kwargs)
    make = partial(make_env, cfg.env.id, kwargs, env_fn)
    make_eval = partial(make_env, cfg.env.id, kwargs | plain(cfg.env.eval_kwargs), env_fn)

    @cache
    def probe() -> Spaces:
        with closing(make()) as env:
            return _spaces_of(env)

    return EnvBatch(make, probe, cfg.seed, "collector"), EnvBatch(make_eval, probe, cfg.seed, "evaluator")


class EnvBatch:
    """An env whose episode ends is reset within the same step, so no transition joins two episodes."""

    def __init__(self, make: Callable[[], Env], probe: Callable[[], Spaces], seed: int, name: str) -> None:
        self._make, self._probe, self._seed, self.name = make, probe, seed, name
        self._envs: list[Env] = []
        self._closing = ExitStack()

    @property
    def spaces(self) -> Spaces:
        return self._probe()

    def open(self, indices: Sequence[int]) -> None:
        """Build the envs that have these indices in the whole run."""
        self._indices = indices
        # For envs that draw from a global generator: they differ between nodes, and repeat in the same layout.
        shared = int(generator(self._seed, f"{self.name} globals", indices[0]).integers(2**32))
        random.seed(shared)
        np.random.seed(shared)
        self._adapt = action_adapter(self.spaces.action)
        self.obs = self.spaces.empty_observations(len(indices))
        """What each env shows now. Every step overwrites it."""
        with ExitStack() as built:
            self._envs = [built.enter_context(closing(self._make())) for _ in indices]
            for own in map(_spaces_of, self._envs):
                if own.action != self.spaces.action or own.observation.shape != self.spaces.observation.shape:
                    raise ConfigError(f"a {self.name} env has {own}, but the policy was built for {self.spaces}")
            self._closing = built.pop_all()

    def close(self) -> None:
        self._envs = []
        self._closing.close()

    def reset(self, run: int = 0) -> None:
        """Start each env from its seed, which depends on the run's seed and its index alone."""
        self._steps = 0
        self._scores, self._began = [0.0] * len(self._envs), [0] * len(self._envs)
        for row, index in enumerate(self._indices):
            try:
                self._restart(row, int(generator(self._seed, f"{self.name} env", index, run).integers(2**31)))
            except Exception as error:
                error.add_note(f"Raised by {self._where(row, 0)}.")
                raise

    def step(self, actions: NDArray[Any], out: Outcome) -> list[Episode]:
        """Step every env, and return the episodes that ended."""
        self._steps += 1
        next_obs, rewards, terminations, truncations = out
        terminations.fill(False)
        truncations.fill(False)
        scores, shape, ended, row = self._scores, self.obs.shape[1:], [], 0
        try:
            for row, (env, action) in enumerate(zip(self._envs, self._adapt(actions), strict=True)):
                if len(result := env.step(action)) != 5:
                    raise ConfigError(f"an env's step() must return (obs, reward, terminated, truncated, info){_AS_IN}")
                obs, reward, terminated, truncated, _ = result
                if getattr(obs, "shape", None) != shape:
                    self._check_shape(row, obs)
                next_obs[row] = obs
                rewards[row] = reward = float(reward)
                scores[row] += reward
                if terminated or truncated:
                    terminations[row], truncations[row] = terminated, truncated
                    ended.append(row)
            self.obs[:] = next_obs
            episodes = []
            for row in ended:
                episodes.append(self._restart(row))
        except Exception as error:
            error.add_note(f"Raised by {self._where(row, self._steps)}.")
            raise
        return episodes

    def cut_at(self, length: int) -> list[Episode]:
        """End the episodes that have reached `length`."""
        if self._steps < length:
            return []
        return [self._restart(row) for row, began in enumerate(self._began) if self._steps - began >= length]

    def check_finite(self, obs: NDArray[Any], next_obs: NDArray[Any], reward: NDArray[Any]) -> None:
        """Each is `[T, N, ...]`, from the last `T` steps."""
        for name, values, shift in (("observation", next_obs, 1), ("observation", obs, 0), ("reward", reward, 1)):
            if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
                step, row = np.argwhere(~np.isfinite(values))[0][:2]
                where = self._where(row, self._steps - len(values) + step + shift)
                raise RunError(f"{where}: its {name} is {values[step, row]}, which is not finite")

    def _restart(self, row: int, seed: int | None = None) -> Episode:
        """End one env's episode, and begin its next."""
        episode = Episode(self._indices[row], self._scores[row], self._steps - self._began[row])
        self._scores[row], self._began[row] = 0.0, self._steps
        result = self._envs[row].reset(seed=seed)
        if type(result) is not tuple or len(result) != 2:
            raise ConfigError(f"an env's reset() must return (obs, info){_AS_IN}")
        self._check_shape(row, result[0])
        self.obs[row] = result[0]
        return episode

    def _check_shape(self, row: int, obs: Any) -> None:
        # numpy would broadcast a scalar over the row in silence.
        if obs is None or np.shape(obs) != self.obs.shape[1:]:
            raise RunError(
                f"{self._where(row, self._steps)}: its observation is a {type(obs).__name__} of shape {np.shape(obs)}, "
                f"but its space has the shape {self.obs.shape[1:]}"
            )

    def _where(self, row: int, step: int) -> str:
        return f"{self.name} env {self._indices[row]}, at its step {step}"


def _spaces_of(env: Env) -> Spaces:
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise ConfigError(f"an env's reset() must take the keyword `seed`{_AS_IN}") from None
    return Spaces(getattr(env, "observation_space", None), getattr(env, "action_space", None))
