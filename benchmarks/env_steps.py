"""Env steps a second through the subprocess manager, beside Gymnasium's AsyncVectorEnv and beside one process."""

import argparse
import time
from contextlib import closing, contextmanager
from functools import partial
from statistics import median

import gymnasium as gym
import numpy as np

from ding_like.config import compile_config
from ding_like.envs import make_envs

ENVS = 8


class Burning(gym.Wrapper):
    """CartPole with a step that takes processor time, so that two on one core would take twice as long."""

    def __init__(self, seconds):
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self.seconds = seconds

    def step(self, action):
        until = time.thread_time() + self.seconds
        result = self.env.step(action)
        while time.thread_time() < until:
            pass
        return result


def cartpole():
    return gym.make("CartPole-v1", disable_env_checker=True)


@contextmanager
def ours(manager, make):
    with closing(make_envs(compile_config({"algo": "ppo", "env": {"manager": manager}}), make)[0]) as envs:
        envs.open(range(ENVS))
        envs.reset()
        yield envs.step


@contextmanager
def gymnasiums(make):
    with closing(gym.vector.AsyncVectorEnv([make] * ENVS)) as envs:
        envs.reset(seed=0)
        yield envs.step


def compare(title, other, opening, make, steps, rounds):
    actions = np.random.default_rng(0).integers(2, size=(steps, ENVS))

    def speed(step):
        start = time.perf_counter()
        for row in actions:
            step(row)
        return actions.size / (time.perf_counter() - start)

    with opening(make) as theirs, ours("subprocess", make) as own:
        speeds = np.array([(speed(theirs), speed(own)) for _ in range(rounds + 1)][1:])  # the first warms up
    ratios = speeds[:, 1] / speeds[:, 0]
    print(
        f"  {title:18} {other} {median(speeds[:, 0]):,.0f} steps/s, subprocess {median(speeds[:, 1]):,.0f}: "
        f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(f"\n{ENVS} envs under random actions, medians of {rounds} interleaved rounds")
    compare("CartPole", "AsyncVectorEnv", gymnasiums, cartpole, 1000, rounds)
    # The middle one is where `auto` begins to choose workers.
    for seconds, steps in ((0, 2000), (62.5e-6, 1000), (1e-3, 100)):
        title = f"{seconds * 1e3:g} ms a step" if seconds else "CartPole"
        compare(title, "one process", partial(ours, "base"), partial(Burning, seconds), steps, rounds)


if __name__ == "__main__":
    main()
