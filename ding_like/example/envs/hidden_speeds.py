"""CartPole that shows where the cart and the pole are, but not how fast they move. It takes a memory to solve."""

from typing import Any

import gymnasium as gym
import numpy as np

_POSITIONS = np.array([1, 0, 1, 0], np.float32)


def cartpole() -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: obs * _POSITIONS, env.observation_space)
