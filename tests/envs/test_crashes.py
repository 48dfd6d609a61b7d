"""An env that crashes or hangs in its node's own process, under the manager `auto`."""

import os
import signal
import time
from pathlib import Path
from subprocess import TimeoutExpired

import psutil
import pytest

import ding_like
from ding_like.envs.managers import choice
from tests.pipelines import train
from tests.support import DITASK, ditask, read_json, read_metrics, short, started, write_config
from tests.toys import Counting

ACCIDENTS = """
import ctypes, os, signal, time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv

from ding_like.envs.managers import choice
from ding_like.framework import tag

choice._TIMEOUTS["step_timeout"] = 0.5
choice.WORTH_WORKERS_S = 1


@tag("learner")
def imported_early(ctx):
    pass


def freeze():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    time.sleep(1000)


class Env(CartPoleEnv):
    def __init__(self, accident=None, again=False):
        super().__init__()
        self.accident, self.again, self.steps = accident, again, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and self.accident and (self.again or not Path("happened").exists()):
            Path("happened").touch()
            {"segfault": lambda: ctypes.string_at(0), "exit": lambda: os._exit(3), "freeze": freeze, "pdb": breakpoint}[
                self.accident
            ]()
        return super().step(action)
"""


def config(**kwargs):
    Path("accidents.py").write_text(ACCIDENTS)
    env = {"id": "accidents:Env", "kwargs": kwargs, "eval_kwargs": {"accident": None}}
    return write_config(short("ppo", env=env, use=["accidents:imported_early"], checkpoint={"every": 256}))


@pytest.mark.slow
@pytest.mark.parametrize(("accident", "workers"), [("segfault", 1), ("exit", 3), ("freeze", 1), ("freeze", 2)])
def test_one_accident_changes_nothing(accident, workers):
    done = ditask("train", "--config", config(accident=accident), f"--parallel-workers={workers}", "--run-dir=run")
    assert "goes on from its last checkpoint" in done.stderr
    assert "have the subprocess manager, because an env has taken its process down" in done.stderr
    ditask("train", "--config", config(), "--run-dir=whole")
    assert read_json("run/summary.json")["weights_sha256"] == read_json("whole/summary.json")["weights_sha256"]


@pytest.mark.slow
def test_an_env_that_always_crashes_there_is_rebuilt_in_a_worker():
    done = ditask("train", "--config", config(accident="segfault", again=True), "--run-dir=run")
    assert "was killed by SIGSEGV in step(). It is rebuilt" in done.stderr
    assert read_json("run/summary.json")["status"] == "finished"


@pytest.mark.slow
def test_a_debuggers_prompt_works_in_one_process_and_is_no_hang():
    with started(DITASK, "train", "--config", config(accident="pdb"), "--run-dir=run", stdin=True) as run:
        assert any("-> return super().step(action)" in line for line in run.stdout)
        time.sleep(1.5)  # three time-outs, for nothing to happen
        stdout, stderr = run.communicate("p self.steps + 2\nc\n", timeout=60)
    assert (run.returncode, "42" in stdout, "rebuilt" in stderr) == (0, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("to_group", [False, True])
def test_one_signal_is_one_whether_it_goes_to_ditask_or_to_its_group(to_group):
    with started(DITASK, "train", "--config", config(), "--set=max_env_step=1e9", "--run-dir=run") as run:
        assert any("steps" in line for line in run.stderr)
        if to_group:  # the parent gets to it late, as on a busy machine
            run.send_signal(signal.SIGSTOP)
            os.killpg(run.pid, signal.SIGINT)
            child = psutil.Process(read_json("run/nodes.json")[0]["pid"])
            assert any("Stopping" in line for line in run.stderr)
            run.send_signal(signal.SIGCONT)
            assert child.ppid() == run.pid
        else:
            run.send_signal(signal.SIGINT)
        run.communicate(timeout=60)
    assert (run.returncode, read_json("run/summary.json")["status"]) == (130, "interrupted")
    assert ding_like.load_policy("run", which="latest").env_step == read_json("run/summary.json")["env_step"]


@pytest.mark.slow
def test_a_paused_run_in_one_process_goes_on():
    with started(DITASK, "train", "--config", config(), "--set=max_env_step=1e9", "--run-dir=run") as run:
        assert any("steps" in line for line in run.stderr)
        for _ in range(6):
            run.send_signal(signal.SIGSTOP)
            time.sleep(0.3)  # longer than the parent waits at a time
            run.send_signal(signal.SIGCONT)
            with pytest.raises(TimeoutExpired):
                run.wait(0.05)
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=60)
    assert (run.returncode, read_json("run/summary.json")["status"]) == (130, "interrupted")


def test_a_quick_env_that_hangs_once_is_rebuilt_in_a_users_process(monkeypatch, caplog):
    class Hanging(Counting):
        def step(self, action):
            calls.append(action)
            if len(calls) == 300:
                time.sleep(300)
            return super().step(action)

    calls = []
    monkeypatch.setitem(choice._TIMEOUTS, "step_timeout", 0.3)
    monkeypatch.setattr(choice, "WORTH_WORKERS_S", 1)
    summary = train(short("ppo"), env_fn=Hanging)
    assert "took longer than env.step_timeout (0.3 s) in step(). It is rebuilt" in caplog.text
    assert "time.sleep(" in caplog.text
    assert summary["status"] == "finished"
    assert read_metrics(summary["run_dir"], "collect/return")
