"""The standard preprocessing of Atari games (Mnih et al., 2015)."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from ding_like.errors import ConfigError

GAME_GOES_ON = "ding_like/game_goes_on"
"""In the info of a lost life. It ends an episode for learning, but the score that is logged is the whole game's."""
_NOOP, _FIRE = 0, 1


def make_game(spec: Any, kwargs: dict[str, Any], training: bool) -> gym.Env[Any, Any]:
    """Four grey frames of 84 x 84, each the maximum of the last two of four. Rewards stay the game's own."""
    settings = {"disable_env_checker": True, **kwargs}
    if kwargs.get("obs_type") == "ram":
        return gym.make(spec, **settings)
    if kwargs.get("continuous") or kwargs.get("obs_type", "rgb") not in ("rgb", "grayscale"):
        key = "continuous" if kwargs.get("continuous") else "obs_type"
        raise ConfigError(
            f"env.kwargs.{key}={kwargs[key]!r} does not fit the Atari preprocessing, which presses NOOP and FIRE and "
            "reads the screen. Build the game in a function of your own, and name that as module:callable."
        )
    # The preprocessing fetches its two screens itself, and reads only their size from the space.
    game: Any = gym.Wrapper(gym.make(spec, **{**settings, "obs_type": "ram", "frameskip": 1}))
    game.observation_space = gym.spaces.Box(0, 255, game.unwrapped.ale.getScreenDims(), np.uint8)
    frames = gym.wrappers.AtariPreprocessing(game, frame_skip=kwargs.get("frameskip", 4))
    return gym.wrappers.FrameStackObservation(Lives(frames, training), 4)


class Lives(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE at the start of each life, which some games wait for. In training a lost life ends the episode."""

    def __init__(self, env: gym.Env[Any, Any], training: bool) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        self._ale, self._training = game.ale, training
        self._opening = _FIRE if game.get_action_meanings()[_FIRE] == "FIRE" else _NOOP
        self._lives, self._goes_on, self._owed = 0, False, 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or not self._goes_on:
            self.env.reset(seed=seed, options=options)
        obs, reward, terminated, truncated, info = self.env.step(self._opening)
        self._lives, self._goes_on, self._owed = self._ale.lives(), False, float(reward)
        return self.reset() if terminated or truncated else (obs, info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward, self._owed = float(reward) + self._owed, 0.0
        lost, self._lives = self._ale.lives() < self._lives, self._ale.lives()
        if not lost or terminated or truncated:
            return obs, reward, terminated, truncated, info
        if self._training:
            self._goes_on = True
            return obs, reward, True, False, {**info, GAME_GOES_ON: True}
        self._owed = reward
        return self.step(self._opening)
