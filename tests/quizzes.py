"""Envs as users write them, with the habits that once gave wrong results. It imports no torch."""

import itertools
import random
import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Guess(gym.Env):
    """Five times an episode it shows a side, as `offset` or `offset + unit`, and pays 1 for naming that."""

    def __init__(self, unit=1.0, offset=0.0, dtype="float32", continuous=False):
        self.unit, self.offset, self.dtype = unit, offset, np.dtype(dtype)
        self.observation_space = Box(0, 2 * (offset + unit), (2,), self.dtype)
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.calls = 0

    def draw(self):
        return int(self.np_random.integers(2))

    def show(self):
        self.side = self.draw()
        return np.array([self.offset + self.unit * self.side, self.offset], self.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.show(), {}

    def step(self, action):
        self.left, self.calls = self.left - 1, self.calls + 1
        reward = float((np.sum(action) > 0) == self.side)
        return self.show(), reward, not self.left, False, {}


class Board(Guess):
    """The side is one of two codes in one cell of a grid, which is declared up to `high`."""

    def __init__(self, high=255, shape=(3, 3, 3)):
        super().__init__()
        self.observation_space = Box(0, high, tuple(shape), np.uint8)

    def show(self):
        self.side, grid = self.draw(), np.ones(self.observation_space.shape, np.uint8)
        grid.flat[grid.size // 2] = 5 + self.side
        return grid


def _from_torch():
    import torch

    return float(torch.randn(()))


SOURCES = {
    "random": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.randn(),
    "torch": _from_torch,
}


class Global(Guess):
    """Shows numbers from a global generator, from its step `begins` on. With `seeds` it seeds numpy's in `reset`."""

    def __init__(self, source="numpy", begins=0, seeds=False, pause=0.0):
        super().__init__()
        self.source, self.begins, self.seeds, self.pause = source, begins, seeds, pause
        np.random.seed(0)

    def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def show(self):
        time.sleep(self.pause)
        self.side = 0
        return np.float32([SOURCES[self.source]() if self.calls >= self.begins else 0, 0])


def globals_in_a_vector(num_envs, kind="SyncVectorEnv", **kwargs):
    return getattr(gym.vector, kind)([lambda: Global(**kwargs)] * num_envs)


SHARED = np.random.default_rng(0)


class ModuleGenerator(Guess):
    def draw(self):
        time.sleep(0.001)
        return int(SHARED.integers(2)) if self.calls > 100 else 0


class ClassCounter(Guess):
    tasks = itertools.count()

    def draw(self):
        time.sleep(0.001)
        return next(self.tasks) % 2


class Wage(Guess):
    """Every episode earns 500."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 100.0, *rest


def clip_at_10(value):
    return np.clip(value, -10, 10)


def normalized_wage():
    return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(Wage()))


def as_in_cleanrl(**kwargs):
    env = gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(Guess(**kwargs)))
    env = gym.wrappers.TransformObservation(env, clip_at_10, env.observation_space)
    return gym.wrappers.TransformReward(gym.wrappers.NormalizeReward(env), clip_at_10)


class TwoLives(gym.Wrapper):
    """Ends an episode at the game's second step too, without resetting the game, and pays a tenth."""

    is_over = True

    def reset(self, **kwargs):
        if self.is_over or kwargs.get("seed") is not None:
            self.shown = self.env.reset(**kwargs)[0]
        return self.shown, {}

    def step(self, action):
        self.shown, reward, self.is_over, truncated, info = self.env.step(action)
        return self.shown, reward / 10, self.is_over or self.unwrapped.left == 3, truncated, info


class Stages(Guess):
    """Stage 1 pays 10 a step for action 0, and stage 2 pays 1 for action 1."""

    def __init__(self, stage=1):
        super().__init__()
        self.rules, self.reports = SimpleNamespace(stage=stage), 0

    stage = property(lambda self: self.rules.stage, lambda self, stage: self.go_to(stage))

    def draw(self):
        return self.stage - 1

    def go_to(self, stage):
        self.rules.stage = stage

    def report(self):
        self.reports += 1

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * (10 if self.stage == 1 else 1), *rest


class Delivery(Guess):
    """Every fourth episode gives a flag, a number and a nested number. The others give nothing."""

    episodes = 0

    def step(self, action):
        obs, _, ended, *_ = super().step(action)
        self.episodes += ended
        given = {"is_success": True, "minutes": 7.0, "cost": {"fuel": 3}, "arrived": 1.0}
        return obs, 6.0, ended, False, given if ended and self.episodes % 4 == 0 else {}


class Alternate(Guess):
    """Shows nothing, and pays for an action unlike the last. A coin earns 2.5, and a fixed action at most 1."""

    def show(self):
        self.side = 0
        return np.zeros(2, np.float32)

    def step(self, action):
        result = super().step(action)
        self.side = 1 - int(np.sum(action) > 0)
        return result


class Split(Guess):
    def __init__(self, split="test"):
        super().__init__()
        self.split = split

    def step(self, action):
        obs, _, *rest, _ = super().step(action)
        return obs, {"train": 1.0, "val": 2.0, "test": 3.0}[self.split], *rest, {"orders": 4}


def quiz(name, **kwargs):
    return {"id": f"tests.quizzes:{name}", "kwargs": kwargs}
