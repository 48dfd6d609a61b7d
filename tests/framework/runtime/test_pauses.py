"""A whole run is stopped for longer than its time-outs, and goes on as if nothing had happened."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, free_ports, started

pytestmark = pytest.mark.slow

# Whatever calls `hold` prints a line, and goes on once the test has paused and continued the run.
HOLD = """
import time
from pathlib import Path

def hold(name):
    print(name, flush=True)
    while not Path(f"continued after {name}").exists():
        time.sleep(0.01)
    time.sleep(0.25)  # long enough for whoever times this to look
"""
ON_PATH = {"PYTHONPATH": f".:{ROOT}"}


@pytest.fixture(autouse=True)
def holding():
    Path("holding.py").write_text(HOLD)


def pause(name, seconds, *roots):
    """As a scheduler does it: every process of the run."""
    processes = [psutil.Process(root.pid) for root in roots]
    processes += [child for process in processes for child in process.children(recursive=True)]
    with ExitStack() as resuming:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                resuming.callback(os.kill, process.pid, signal.SIGCONT)
        time.sleep(seconds)
        Path(f"continued after {name}").touch()


def pause_at(name, seconds, process, *others):
    assert process.stdout.readline() == f"{name}\n", process.stderr.read()
    pause(name, seconds, process, *others)


def ends_with(process):
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr) == (0, "")
    return stdout


ENV = """
import gymnasium as gym, numpy as np
from holding import hold

class Held(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        if seed:  # the probe's seed is 0
            hold("reset")
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 2:
            hold("step")
        return np.float32([self.steps]), 0.0, False, False, {}
"""
STEPS = """
from tests.envs.driving import drive, opened

with opened(1, id="held:Held", manager="subprocess", reset_timeout=1.5, step_timeout=1.5) as envs:
    print(drive(envs, 3)[0]["next_obs"].ravel().tolist())
"""


def test_no_env_is_rebuilt_after_a_pause_in_its_reset_or_step():
    Path("held.py").write_text(ENV)
    with started(sys.executable, "-c", STEPS, env=ON_PATH) as process:
        pause_at("reset", 1.6, process)
        pause_at("step", 1.6, process)
        assert ends_with(process) == "[1.0, 2.0, 3.0]\n"


NODES = """
import json, sys
from ding_like.framework import Parallel, tag, task
from ding_like.framework.parallel.transport.router import current_router
from holding import hold

def main():
    current_router().start_timeout = 1.5  # from here on, so that it does not limit the start of the processes
    seen = []

    @tag("collector", writes="batch")
    def collect(ctx):
        hold("the run")
        ctx.batch = 7

    if task.router.node_id == 1:
        hold("the start")
    with task.start():
        task.use(collect).use(tag("learner", reads="batch")(lambda ctx: seen.append(ctx.batch))).run(1)
    return seen

if __name__ == "__main__":
    print(Parallel.runner(1, heartbeat_timeout=1.5, **json.loads(sys.argv[1]))(main))
"""


def test_two_launchers_go_on_after_a_pause_in_their_start_and_in_the_run():
    Path("nodes.py").write_text(NODES)
    (port,) = free_ports(1)
    head = {"world_size": 2, "ports": port}
    tail = {"world_size": 2, "node_ids": 1, "attach_to": [f"tcp://127.0.0.1:{port}"]}
    with (
        started(sys.executable, "nodes.py", json.dumps(head)) as first,
        started(sys.executable, "nodes.py", json.dumps(tail)) as second,
    ):
        pause_at("the start", 1.6, second, first)
        pause_at("the run", 1.6, second, first)
        outputs = [process.communicate(timeout=60) for process in (first, second)]
    assert [stdout for stdout, _ in outputs] == ["[[7]]\n", "[[]]\n"], outputs


GRACE = """
import signal
from ding_like.errors import NodeError
from ding_like.framework import Parallel, task
from ding_like.framework.parallel.launch import local_nodes
from holding import hold

def main():
    with task.start():
        if task.router.node_id == 0:
            task.wait_for("ready")
            raise ValueError
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        task.emit("ready")
        signal.sigwait([signal.SIGTERM])  # the launcher's word to stop
        hold("the grace")
        print("cleaned up", flush=True)

if __name__ == "__main__":
    local_nodes.GRACE_S = 1.5
    try:
        Parallel.runner(2)(main)
    except NodeError:
        pass
"""


def test_a_pause_does_not_use_up_the_time_that_nodes_have_to_stop():
    Path("grace.py").write_text(GRACE)
    with started(sys.executable, "grace.py") as process:
        pause_at("the grace", 1.6, process)
        assert process.communicate(timeout=60)[0] == "cleaned up\n"


WAITS = """
import threading
from ding_like.framework import task
from ding_like.framework.parallel.launch import health
from holding import hold

health._STALL_S = 1.5

def waits(ctx):
    threading.Timer(0.1, lambda: (hold("the wait"), task.emit("news", 7))).start()
    print(task.wait_for("news", timeout=1.5))

with task.start():
    task.use(waits).run(1)
"""


def test_a_pause_neither_ends_a_wait_for_an_event_nor_is_reported_as_a_stall():
    with started(sys.executable, "-c", WAITS, env=ON_PATH) as process:
        pause_at("the wait", 1.6, process)
        assert ends_with(process) == "((7,), {})\n"
