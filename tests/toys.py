"""Small envs whose right results are known. It imports no torch, so that workers start quickly."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Counting(gym.Env):
    """Shows the step within the episode, and pays 1 a step."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=3, terminated=True, truncated=False, fault=None):
        self.length, self.flags, self.fault = length, (terminated, truncated), fault
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1
        if self.obs[0] == 2 and self.fault:
            obs, reward = {"nan": (self.obs * np.nan, 1), "inf": (self.obs, np.inf), "shape": (2.0, 1)}[self.fault]
            return obs, reward, False, False, {}
        flags = self.flags if self.obs[0] == self.length else (False, False)
        return self.obs, 1.0, *flags, {}


class Echo(gym.Env):
    """Pays 1 for repeating the observation, in episodes of one step."""

    observation_space = Discrete(3, start=-1)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(-1, 2))
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float(action == self.shown), True, False, {}


class Aim(gym.Env):
    """Pays minus the distance of the action from 17, in episodes of one step."""

    observation_space = Box(-1, 1, (2,), np.float64)
    action_space = Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(2), -abs(float(action[0]) - 17), True, False, {}


class Detour(gym.Env):
    """Action 0 pays 1 and ends the episode. Action 1 pays nothing until its third time, and then 4."""

    observation_space = Discrete(4)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += action
        return self.place, 4.0 * (self.place == 3) if action else 1.0, not action or self.place == 3, False, {}


class Steer(gym.Env):
    """Two steps. Only the second pays: 4, less the first action's distance from 17 and its own from 12, over 4."""

    observation_space = Box(0, 1, (2,))
    action_space = Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        self.miss = None
        return np.zeros(2), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.miss is None:
            self.miss = abs(float(action[0]) - 17)
            return np.array([1, self.miss / 7]), 0.0, False, False, {}
        return np.ones(2), 4 - (self.miss + abs(float(action[0]) - 12)) / 4, True, False, {}


class Rows(gym.Env):
    """Shows five rows of three random numbers, in episodes of one step."""

    observation_space = Box(0, 1, (5, 3))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random((5, 3)), {}

    def step(self, action):
        return np.zeros((5, 3)), float(action), True, False, {}


class Screen(gym.Env):
    observation_space = Box(0, 255, (36, 36, 3), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.high, float(action), True, False, {}


class Film(gym.Env):
    """Shows its last four frames, each of random pixels, in episodes of seven steps."""

    observation_space = Box(0, 255, (4, 24, 24), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = [self.np_random.integers(256, size=(24, 24), dtype=np.uint8)] * 4
        return np.stack(self.frames), {}

    def step(self, action):
        self.frames.append(self.np_random.integers(256, size=(24, 24), dtype=np.uint8))
        return np.stack(self.frames[-4:]), float(action), len(self.frames) == 11, False, {}


class Roaming(gym.Env):
    """A goal env for any kind of action, which moves it along a line. It raises for an action that its mask forbids."""

    observation_space = Dict(achieved_goal=Box(-9, 9, (1,)), desired_goal=Box(-9, 9, (1,)), clock=Discrete(10))

    def __init__(self, actions="discrete", masked=False):
        box, self.masked = Box(-1, 2, (2,)), masked
        self.action_space = {
            "discrete": Discrete(3),
            "components": MultiDiscrete([3, 2]),
            "box": box,
            "boxes": Dict(a=box, b=Box(5, 6, ())),
            "mixed": Dict(amount=box, choice=Tuple([Discrete(3, start=1), MultiBinary(2)])),
        }[actions]

    def compute_terminated(self, achieved, desired, info):
        return np.abs(achieved - desired)[..., 0] < 0.5

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.clock = np.zeros(1, np.float32), np.float32(self.np_random.uniform(-4, 4, 1)), 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        flat = gym.spaces.flatten(self.action_space, action)
        assert not (self.masked and flat[self.forbidden + 2 * isinstance(action, dict)]), action
        self.place = np.float32(self.place + np.sin(flat @ np.arange(1, len(flat) + 1) * 2.0))
        self.clock += 1
        (obs, info), goals = self.observe(), (self.place, self.goal, {})
        return obs, self.compute_reward(*goals), bool(self.compute_terminated(*goals)), self.clock == 9, info

    def observe(self):
        self.forbidden = self.np_random.integers(3)
        mask = np.arange(5 if isinstance(self.action_space, MultiDiscrete) else 3) != self.forbidden
        mask = {"choice": (mask, None)} if isinstance(self.action_space, Dict) else mask
        obs = {"achieved_goal": self.place, "desired_goal": self.goal, "clock": self.clock}
        return obs, {"action_mask": mask} if self.masked else {}
