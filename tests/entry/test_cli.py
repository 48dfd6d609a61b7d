import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from ding_like.run import read_checkpoint
from tests.support import DITASK, ditask, read_json, run, short, started, write_config

CARTPOLE = ["train", "ppo", "--env", "CartPole-v1"]
OWN = """
from ding_like.framework import tag, task

def pipeline(*steps):
    with task.start():
        for step in steps:
            task.use(step)
        task.run(3)

def main():
    pipeline(tag("a")(lambda ctx: task.log({"own": 1})))

def unwritten():
    pipeline(tag("a", reads=["x"])(print))

def raises():
    pipeline(tag("a")(lambda ctx: None), tag("b")(lambda ctx: 1 / 0))

def needs(argument): ...
"""


@pytest.fixture(autouse=True)
def own_module(in_own_folder):
    Path("own.py").write_text(OWN)


def test_help_loads_nothing_heavy():
    imported = run(sys.executable, "-X", "importtime", DITASK, "--help")
    assert "--parallel-workers" in imported.stdout
    assert not re.search(r"\| +(torch|numpy|pydantic|mpire)$", imported.stderr, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel-workers", "2"], "--main MODULE.FUNC"),
        (["-m", "own.main", "--parallel-workers", "0"], "--parallel-workers"),
        (["-m", "own.main", "--topology", "ring"], "'mesh', 'star'"),
        (["-m", "own.main", "-p", "nowhere"], "does not exist"),
        (["-m", "own.py"], "such as own.main"),
        (["-m", "onw.main"], "no module 'onw'"),
        (["-m", "own.mian", "--parallel-workers", "3"], "Did you mean 'main'"),
        (["-m", "own.needs"], "without arguments"),
        (["-m", "own.unwritten", "--parallel-workers", "2"], "reads ctx.x, which nothing writes"),
        (["-m", "own.main", "--seed", "1"], "this pipeline has none"),
        (["-m", "own.main", "--roles", "a,b", "--parallel-workers", "3"], "are for 2 workers"),
        (["-m", "own.main", "--run-dir", "own.py"], "cannot make the run folder"),
        (["-m", "own.main", "--mq-type", "redis"], "'redis' is not built"),
        (["-m", "own.main", "--ports", "50515;50516"], "no list of whole numbers"),
        (["--seed", "1", *CARTPOLE], "put it after the command"),
        (["train", "ppo"], "name the env with --env"),
        (["train", "pop", "--env", "CartPole-v1"], "Choose ppo, a2c"),
        (["train", "ppo", "--env", "CartPol-v1", "--parallel-workers", "4"], "Did you mean: `CartPole`"),
        ([*CARTPOLE, "--set", "learn.epoch=1"], "Did you mean 'learn.epochs'"),
        ([*CARTPOLE, "--set", "seed"], "KEY=VALUE"),
        ([*CARTPOLE, "--config", "none.yaml"], "No such file"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_exits_2_with_one_message(flags, message):
    stderr = ditask(*flags, code=2).stderr
    assert stderr.count(message) == 1
    assert "Traceback" not in stderr
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_exits_1_with_the_users_frames(workers):
    stderr = ditask("-m", "own.raises", "--parallel-workers", workers, "--run-dir", "run", code=1).stderr
    assert re.search(r"(?s)ZeroDivisionError.*own\.py.*middleware <lambda> \(b\)", stderr)
    assert "framework" not in stderr
    assert read_json("run/summary.json")["status"] == "failed"


def test_the_package_wins_over_an_installed_module():
    Path("folder").mkdir()
    Path("folder/tabnanny.py").write_text(OWN)
    ditask("-p", "folder", "-m", "tabnanny.main", "--run-dir", "run")
    assert Path("run/metrics.jsonl").read_text().count('"own"') == 3


def test_plan_shows_who_runs_what_and_runs_nothing():
    plan = ditask(*CARTPOLE, "--parallel-workers", 4, "--plan").stdout
    assert "StepCollector  [collector: nodes 2, 3; lag 0]\n      ticket: env_episode, env_step, weights\n" in plan
    assert not Path("runs").exists()


@pytest.mark.slow
def test_flags_win_over_the_file_and_the_stored_config_repeats_the_run():
    config = write_config(short("dqn", seed=1, env={"id": "Acrobot-v1"}))
    flags = ["--env", "tests.toys:Echo", "--seed", 2, "--set", "max_env_step=2.56e2", "--run-dir", "a"]
    ditask("train", "dqn", "--config", config, *flags, "--roles", "collector,learner+evaluator", "--topology", "star")
    stored = read_checkpoint("a/ckpt/latest.safetensors")["config"]
    assert (stored["seed"], stored["env"]["id"], stored["max_env_step"]) == (2, "tests.toys:Echo", 256)
    ditask("train", "dqn", "--config", "a/config.yaml", "--run-dir", "b")
    assert read_json("a/summary.json")["weights_sha256"] == read_json("b/summary.json")["weights_sha256"]


@pytest.mark.parametrize(
    ("workers", "target", "signum", "code", "status"),
    [
        (1, "group", signal.SIGINT, 130, "interrupted"),
        (4, "group", signal.SIGINT, 130, "interrupted"),
        (4, "launcher", signal.SIGTERM, 143, "interrupted"),
        (4, "launcher", signal.SIGKILL, -9, "failed"),
        (4, 2, signal.SIGINT, 130, "interrupted"),
        (4, 0, signal.SIGKILL, 1, "failed"),
        (4, 3, signal.SIGSEGV, 1, "failed"),
    ],
)
@pytest.mark.slow
def test_a_signal_ends_the_run_and_leaves_nothing(workers, target, signum, code, status):
    endless = ["--set", "max_env_step=1e9", "--set", "eval.stop_value=null", "--run-dir", "run"]
    with started(DITASK, *CARTPOLE, *endless, "--parallel-workers", workers) as process:
        assert any("steps" in line for line in process.stderr)
        pids = {node["node_id"]: node["pid"] for node in read_json("run/nodes.json")}
        os.kill({"group": -process.pid, "launcher": process.pid, **pids}[target], signum)
        stderr = process.communicate(timeout=20)[1]
    summary = read_json("run/summary.json")
    assert (process.returncode, summary["status"]) == (code, status), stderr
    assert "Traceback" not in stderr
    if status == "interrupted":
        assert read_checkpoint("run/ckpt/latest.safetensors")["env_step"] == summary["env_step"] > 0
    elif code == 1:
        assert re.search(rf"node {target} \(\w+\) was killed by {signum.name}", stderr)


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    command = [DITASK, "train", "ppo", "--config", write_config(short("ppo")), "--parallel-workers", "2"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs), os.fdopen(ours, "rb", buffering=0) as screen, suppress(OSError):
        os.close(theirs)
        while part := screen.read(4096):
            shown += part
    assert re.search(r"\r100%\|.+\| 640/640, [\d.]+k?/s, return [\d.]+", shown.decode())
