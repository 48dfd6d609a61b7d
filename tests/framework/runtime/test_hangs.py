"""Long waits where no node waits for another. A sleep here is the slow work under test."""

import logging
import pdb
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from ding_like.framework import Parallel, task
from ding_like.framework.parallel.launch import health
from ding_like.run.options import RunOptions, using_options
from tests.envs.driving import collector_envs

STALL_S = 0.2
FIRST = "A wait has lasted 0.2 s. The run goes on, but may have stalled:\n  node 0 "


class Reports(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts, self.came = [], threading.Semaphore(0)

    def emit(self, record):
        self.texts.append(record.getMessage())
        self.came.release()

    def hang(self, spins=False):
        """Until the next report."""
        give_up = time.monotonic() + 20
        while not self.came.acquire(timeout=0 if spins else 20):
            assert time.monotonic() < give_up


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(health, "_STALL_S", STALL_S)
    logging.getLogger("ding_like").addHandler(handler := Reports())
    yield handler
    logging.getLogger("ding_like").removeHandler(handler)


class Hooked(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, on_build=lambda: None, on_step=lambda: None):
        self.on_step = on_step
        on_build()

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.on_step()
        return np.zeros(1, np.float32), 0.0, False, False, {}


def run_once(middleware, **start):
    with task.start(**start):
        task.use(middleware).run(1)


def play(envs, count, steps):
    def collect(ctx):
        with closing(envs):
            envs.open(range(count))
            envs.reset()
            for _ in range(steps):
                envs.step(np.zeros(count, int))

    run_once(collect)


@pytest.mark.parametrize("async_mode", [False, True])
def test_a_middleware_that_hangs_is_reported_with_its_line_again_and_again(reports, async_mode):
    def stuck(ctx):
        reports.hang()  # here
        reports.hang()

    run_once(stuck, async_mode=async_mode)
    first, second = reports.texts
    assert first.startswith(FIRST + "is in the middleware stuck")
    assert "in stuck\n        reports.hang()  # here" in first
    assert "walk.py" not in first
    assert second.startswith("A wait has lasted 0.6 s.")


@pytest.mark.parametrize("spins", [False, True])
def test_an_env_that_hangs_in_a_step_is_reported(reports, spins):
    play(collector_envs(lambda: Hooked(on_step=lambda: reports.hang(spins)), manager="base"), 1, 1)
    (report,) = reports.texts
    assert report.startswith(FIRST + "is in the middleware collect")
    assert "in step\n        self.on_step()" in report


def test_an_env_that_hangs_as_it_is_built_is_reported_before_the_run_and_in_it(reports):
    envs = collector_envs(lambda: Hooked(on_build=reports.hang), manager="base")
    assert envs.spaces
    play(envs, 1, 0)
    before, _, within = reports.texts  # a function is called twice, to see that it gives two envs
    assert before.startswith(FIRST + "is in the env that is built to read the spaces")
    assert within.startswith(FIRST + "is in the middleware collect")
    assert all("in __init__\n        on_build()" in report for report in reports.texts)


def test_envs_that_are_built_and_stepped_for_long_are_not_reported(reports, monkeypatch):
    monkeypatch.setattr(health, "_STALL_S", 0.4)
    play(collector_envs(lambda: Hooked(lambda: time.sleep(0.04), lambda: time.sleep(0.001)), manager="base"), 20, 40)
    assert reports.texts == []


def test_a_long_computation_is_not_called_a_stall_and_does_not_put_off_the_report_of_one(reports):
    with task.start():
        task.use(lambda ctx: reports.hang(spins=True)).use(lambda ctx: reports.hang()).run(1)
    assert reports.texts[0].startswith("A call has lasted 0.2 s, and is still computing:\n  node 0 is in the middle")
    assert reports.texts[-1].startswith(FIRST)


def test_nothing_is_reported_without_time_outs(reports):
    with using_options(RunOptions(timeouts=False)):
        run_once(lambda ctx: time.sleep(3 * STALL_S))
    assert reports.texts == []


def test_nothing_is_reported_at_a_debuggers_prompt(reports):
    def stops(ctx):
        keyboard = SimpleNamespace(readline=lambda: time.sleep(3 * STALL_S) or "continue\n")
        debugger = pdb.Pdb(stdin=keyboard, nosigint=True, readrc=False)
        debugger.use_rawinput = False
        debugger.set_trace()

    run_once(stops)
    assert reports.texts == []


@pytest.mark.usefixtures("light_nodes")
def test_a_launcher_reports_a_node_that_hangs_though_no_other_waits_for_it(reports, monkeypatch):
    monkeypatch.setattr(health, "_STALL_S", 0.5)

    def stuck(ctx):
        time.sleep(2)

    def main():
        with task.start():
            task.use(stuck).run(1)

    Parallel.runner(1, heartbeat_timeout=2)(main)
    assert "may have stalled:\n  node 0 is in the middleware stuck" in reports.texts[0]
