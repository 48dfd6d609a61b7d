"""Envs that show where things are, but not how fast they move. They take a memory to solve."""

from typing import Any

import gymnasium as gym
import numpy as np


def cartpole() -> gym.Env[Any, Any]:
    return _showing(gym.make("CartPole-v1"), [1, 0, 1, 0])


def pendulum() -> gym.Env[Any, Any]:
    return _showing(gym.make("Pendulum-v1"), [1, 1, 0])


def _showing(env: gym.Env[Any, Any], shown: list[int]) -> gym.Env[Any, Any]:
    factors = np.array(shown, np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * factors, env.observation_space)
