"""EnvPool as a vector env that `reset` can seed. Nothing here imports it."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from ding_like.envs.adapters.wrappers import has_recorder
from ding_like.envs.attributes import layers
from ding_like.errors import ConfigError


def adapt_pool(env: Any, training: bool) -> Any:
    """Put a `SeededPool` in the place of an EnvPool, under any wrappers. Any other env is returned as it is."""
    *wrappers, pool = layers(env)
    if not any(kind.__module__.startswith("envpool.") for kind in type(pool).__mro__):
        return env
    if not all(isinstance(layer, VectorEnv) for layer in (*wrappers, pool)):
        raise ConfigError("build an EnvPool with envpool.make_gymnasium, and wrap it only in gymnasium.wrappers.vector")
    config = pool.config
    if pool.is_async:
        raise ConfigError(
            f"the EnvPool is asynchronous: its batch_size is {config['batch_size']}, and its num_envs {pool.num_envs}. "
            "Which envs step would depend on timing. Leave batch_size out."
        )
    if config["max_num_players"] > 1:
        raise ConfigError(f"the EnvPool's task has {config['max_num_players']} players, but only one is supported")
    if _hides_score(config) and has_recorder(env):
        raise ConfigError(
            "with episodic_life or reward_clip, RecordEpisodeStatistics does not see a game's score. Remove it: the "
            "run records that itself."
        )
    seeded = SeededPool(pool, training)
    if not wrappers:
        return seeded
    wrappers[-1].env = seeded
    return env


class SeededPool(VectorEnv[Any, Any, Any]):
    """A pool's seeds are fixed when it is built, so each `reset` builds a new one with the same settings.

    The given pool is never stepped. It may come from before a fork, which its threads do not survive.
    """

    def __init__(self, pool: Any, training: bool) -> None:
        self._pool: Any = None
        self._pool_class, self._spec_class, self._config = type(pool), type(pool.spec), pool.spec.config
        self._records_games = _hides_score(pool.config)
        if self._records_games and not training:  # an evaluation plays whole games
            self._config = self._config._replace(episodic_life=False)
        self.num_envs, self.render_mode = pool.num_envs, pool.render_mode
        self.metadata = {**pool.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # about EnvPool's bounds, which no user can change
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        # The settings for rendering, and those spaces, are not in the config.
        self._attributes = {name: it for name, it in vars(pool).items() if name.startswith(("_render_", "_gym_"))}
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        self._scores = np.zeros(self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`seed` is one number, or one for each env."""
        # Given one number, EnvPool would count up from it, and pools with near seeds would share envs.
        seeds = seed if np.ndim(seed) else np.random.default_rng(seed).integers(2**31, size=self.num_envs).tolist()
        self.close_extras()
        self._pool = self._pool_class(self._spec_class(self._config._replace(seed=seeds[0], env_seed=seeds)))
        vars(self._pool).update(self._attributes)
        self._scores.fill(0)
        return self._pool.reset()  # type: ignore[no-any-return]

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        if self._records_games:
            info["episode"] = {"r": self._game_scores(info, truncated)}
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        """The first env's frame."""
        frames = self._pool.render()
        return None if frames is None else frames[0]

    def close_extras(self, **kwargs: Any) -> None:
        pool, self._pool = self._pool, None  # its threads end with the last reference, and not in `close`
        if pool is not None:
            pool.close()

    def _game_scores(self, info: dict[str, Any], truncated: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Each game's unclipped score so far. It is NaN, which is not logged, where only a life has ended."""
        self._scores += info["reward"]
        over = info["terminated"].astype(bool) | truncated
        scores = np.where(over | (not self._config.episodic_life), self._scores, np.nan)
        self._scores[over] = 0
        return scores


def _hides_score(config: dict[str, Any]) -> bool:
    """Whether an Atari game's score differs from the sum of an episode's rewards."""
    is_atari = config.keys() >= {"episodic_life", "reward_clip"}  # ViZDoom has only the first, and another info
    return is_atari and bool(config["episodic_life"] or config["reward_clip"])
