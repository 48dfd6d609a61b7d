"""Envs with one peculiarity each. It imports no torch, so that workers can load it."""

import copy
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Steps(gym.Env):
    """Shows the step within the episode and a number drawn at its start, in one dict that it changes in place."""

    observation_space = Dict(step=Box(0, np.inf, (1,)), luck=Box(0, 1, (1,)))
    action_space = Discrete(2)

    def __init__(self, length=3, log=None):
        self.length, self.log, self.level = length, log, 0
        self.obs = {"step": np.zeros(1, np.float32), "luck": np.zeros(1, np.float32)}
        self.note("built")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs["step"][0], self.obs["luck"][0] = 0, self.np_random.random()
        return self.obs, {}

    def step(self, action):
        self.obs["step"][0] += 1
        info = {"level": self.level, "ragged": [[1], [2, 3]], "text": "fine", "nothing": None}
        return self.obs, 1.0 + action, False, bool(self.obs["step"][0] == self.length), info

    def note(self, what):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{what} {os.getpid()}\n")

    def about(self, extra=None):
        return {"pid": os.getpid(), "torch": "torch" in sys.modules, "extra": extra}


def hold_the_gil():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    ctypes.PyDLL(None).sleep(1000)


def swallow_everything():
    while True:
        try:
            threading.Event().wait()
        except BaseException:
            continue


def raise_error():
    raise ValueError("the solver diverged")


FAILURES = {
    "raise": raise_error,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "block": lambda: threading.Event().wait(),
    "swallow": swallow_everything,
    "hold": hold_the_gil,
}


class Failing(Steps):
    """The env whose first seed is `seed` fails at its step `at`, and so do the first `again` that replace it."""

    def __init__(self, how, seeds, at=50, again=0, **kwargs):
        super().__init__(**kwargs)
        self.how, self.seeds, self.at, self.again, self.steps, self.doomed = how, seeds, at, again, 0, False

    def reset(self, *, seed=None, options=None):
        self.doomed = self.doomed or seed in self.seeds[: 1 + self.again]
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        if self.doomed and self.steps == self.at:
            self.note("failing")
            FAILURES[self.how]()
        return super().step(action)


class Slow(Steps):
    def __init__(self, build_s=0, reset_s=0, step_s=0, close_s=0, **kwargs):
        time.sleep(build_s)
        super().__init__(**kwargs)
        self.reset_s, self.step_s, self.close_s, self.stepped = reset_s, step_s, close_s, False

    def reset(self, *, seed=None, options=None):
        time.sleep(self.reset_s)
        return super().reset(seed=seed)

    def step(self, action):
        self.stepped = True
        time.sleep(self.step_s)
        return super().step(action)

    def nap(self, seconds):
        time.sleep(seconds)
        return "late"

    def close(self):
        time.sleep(self.close_s * self.stepped)
        self.note("closed")


def _draw(line):
    while line.recv():
        line.send(1.0)


class Parent(Steps):
    """Has a child process, and draws from the global generator."""

    def __init__(self):
        super().__init__()
        self.line, theirs = multiprocessing.Pipe()
        self.child = multiprocessing.get_context("fork").Process(target=_draw, args=(theirs,))
        self.child.start()

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset()
        self.line.send(True)
        obs["luck"][0] = np.random.random() * self.line.recv()
        return obs, info

    def child_pid(self):
        return self.child.pid

    def close(self):
        self.line.send(False)
        self.child.join()


class Sampling(gym.Env):
    """Shows samples of any space, and insists on legal actions of the right form."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        if not isinstance(self.action_space, Discrete):
            assert (type(action), action.dtype) == (np.ndarray, self.action_space.dtype)
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), self.steps == 5, False, {}


ODD_KEYS = Dict(
    {
        "values": Box(-1, 1, (2,), np.float64),
        "keys": Discrete(3, start=-1),
        "shape": Dict({"items": MultiBinary((2, 2)), "to": Box(-1, 1, ())}),
        "shape.to": Box(0, 9, (2,), np.uint16),
        "": Box(0, 1, (3,), bool),
        "_detach": Dict({7: Discrete(2), "nothing": Tuple(())}),
    }
)
IMAGE_AND_TUPLE = Dict(
    image=Box(0, 255, (7, 7, 3), np.uint8), rest=Tuple((Discrete(4), MultiDiscrete([[2, 3], [4, 5]]), Box(0, 1, (2,))))
)


class Masked(gym.Env):
    """Half of each component's values are legal, and the first never is. At the end none is."""

    def __init__(self, source="info", action="discrete", truncates=False):
        self.action_space, self.choices = {
            "discrete": (Discrete(5), [5]),
            "multi": (MultiDiscrete([3, 5]), [3, 5]),
            "binary": (MultiBinary(3), [2, 2, 2]),
        }[action]
        self.source, self.truncates, self.observation_space = source, truncates, Dict(x=Box(0, 1, (3,)))
        if source == "obs":
            self.observation_space["action_mask"] = MultiBinary(sum(self.choices))
        if source == "method":
            self.action_masks = lambda: np.concatenate(self.legal)

    def show(self):
        self.legal = [np.zeros(count, bool) for count in self.choices]
        for part in self.legal * (self.steps < 4):
            first = int(len(part) > 2)
            part[self.np_random.integers(first, len(part), 2)] = True
        obs, info = {"x": self.np_random.random(3, np.float32)}, {}
        {"obs": obs, "info": info}.get(self.source, {})["action_mask"] = np.concatenate(self.legal).astype(np.int8)
        return obs, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert all(part[chosen] for part, chosen in zip(self.legal, np.ravel(action), strict=True))
        self.steps += 1
        obs, info = self.show()
        return obs, 1.0, self.steps == 4 and not self.truncates, self.steps == 4 and self.truncates, info


class Recall(gym.Env):
    """Shows a bit once, and pays for repeating it two to four steps later."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.left = int(self.np_random.integers(2)), int(self.np_random.integers(2, 5))
        return np.float32([2 * self.bit - 1, 0]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([0, self.left == 1]), float(not self.left and action == self.bit), not self.left, False, {}


def vector(mode, kind="Steps", num_envs=2, bare=False, **kwargs):
    """Wrapped, since the manager would change a bare SyncVectorEnv's mode."""
    if bare:
        return gym.vector.SyncVectorEnv([lambda: globals()[kind](**kwargs)] * num_envs, autoreset_mode=mode)
    copying = [lambda: gym.wrappers.TransformObservation(globals()[kind](**kwargs), copy.deepcopy, None)] * num_envs
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(copying, autoreset_mode=mode))


def pictures():
    return Sampling(IMAGE_AND_TUPLE, Discrete(2))
