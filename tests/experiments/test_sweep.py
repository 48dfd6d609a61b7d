import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml

import ding_like
from ding_like.entry.sweep import program
from ding_like.entry.sweep.checking import check
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.workers import Message
from ding_like.errors import ConfigError
from ding_like.framework.parallel.launch.exit_reports import Failure
from ding_like.run.options import using_options
from tests.support import DITASK, ditask, read_json, read_metrics, run, short, started, until, write_config

pytestmark = pytest.mark.slow

HILL = """
import os, pathlib, signal, sys, time
WAS_PRELOADED = "torch" in sys.modules
from ding_like.config import compile_config
from ding_like.framework import OnlineRLContext, task
from ding_like.framework.runtime.cores import own_cores

def main():
    cfg = compile_config({"algo": "ppo", "max_env_step": 100, "user": {"height": 0.0, "fixed": 0, "mode": "good"}})
    cfg.user.fixed = 1

    def climb(ctx):
        if cfg.user.mode == "raises" or os.path.exists("broken"):
            raise ValueError("no luck")
        if cfg.user.mode == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        while os.path.exists("hold") and os.path.exists("sweep/trials/6") and ctx.env_step:
            pathlib.Path("held").touch()
            time.sleep(0.01)
        ctx.env_step += 10
        score = cfg.seed / 1000 - abs(cfg.user.height - 7)
        task.log({"eval/return": score, "cores": own_cores(), "warm": WAS_PRELOADED})
        task.finish = ctx.env_step == 100

    with task.start(ctx=OnlineRLContext()):
        task.use(climb).run()
"""
HOLD = """
import os, pathlib, time
from ding_like.framework import tag, task

def hold(cfg):
    @tag("learner", reads="env_step")
    def wait(ctx):
        while cfg.seed >= 2 and ctx.env_step == 384 and os.path.exists("hold"):
            pathlib.Path("held").touch()
            time.sleep(0.01)
    return wait
"""
GRID = "--vary=learn.learning_rate=1e-4,1e-2", "--seeds=4", "--jobs=2"


def entries(folder="sweep"):
    return {it["name"]: it for it in read_json(f"{folder}/sweep.json")["runs"]}


def kill_when_held(*flags):
    Path("hold").touch()
    with started(DITASK, "sweep", *flags, "--sweep-dir=sweep") as process:
        until(lambda: Path("held").exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        process.kill()
        process.wait()
    Path("hold").unlink()


def test_a_killed_grid_resumes_to_the_table_of_an_unbroken_one():
    Path("mine.py").write_text(HOLD)
    config = short("ppo", use=["mine:hold"], checkpoint={"every": 256})
    unbroken = ditask("sweep", "--config", write_config(config), *GRID, "--sweep-dir=unbroken").stdout
    kill_when_held("--config=short.json", *GRID)
    kept = {name: Path("sweep", name, "summary.json") for name, it in entries().items() if it["status"] == "finished"}
    shutil.rmtree(kept.popitem()[1].parent)
    written = [path.stat().st_mtime_ns for path in kept.values()]
    assert 2 <= len(kept) <= 3

    resumed = ditask("sweep", "--resume", "--sweep-dir=sweep").stdout
    assert resumed.splitlines()[:-1] == unbroken.splitlines()[:-1]
    assert "learn.learning_rate = 0.01" in resumed
    assert [path.stat().st_mtime_ns for path in kept.values()] == written
    assert any(read_metrics(f"sweep/{name}", "resumed") for name in entries())
    ours, theirs = (
        {name: read_json(f"{folder}/{name}/summary.json")["weights_sha256"] for name in entries(folder)}
        for folder in ("sweep", "unbroken")
    )
    alone = ding_like.train(short("ppo", seed=3, learn={"learning_rate": 1e-2}))["weights_sha256"]
    assert (ours, len(set(ours.values())), ours["2-learning_rate=0.01/seed-3"]) == (theirs, 8, alone)


def test_ctrl_c_saves_the_running_runs():
    flags = "--config", write_config(short("dqn", max_env_step=10**9)), "--jobs=2", "--sweep-dir=sweep"
    with started(DITASK, "sweep", *flags) as process:
        until(lambda: len([it for it in Path("sweep").glob("*/metrics.jsonl") if it.stat().st_size]) == 2)
        os.killpg(process.pid, signal.SIGINT)
        assert "ditask sweep --resume --sweep-dir" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert [it["status"] for it in entries().values()] == ["interrupted"] * 2 + ["waiting"] * 3
    assert len(list(Path("sweep").glob("*/ckpt/latest.safetensors"))) == 2


def test_a_failed_run_does_not_end_the_sweep():
    Path("hill.py").write_text(HILL)
    flags = "--main=hill.main", "--vary=user.mode=raises,good,crashes", "--seeds=1", "--sweep-dir=sweep"
    printed = ditask("sweep", *flags, f"--jobs={os.cpu_count()}").stdout
    assert [it["status"] for it in entries().values()] == ["failed", "finished", "failed"]
    assert "1-mode=raises/seed-0 failed: ValueError: no luck" in printed
    assert "SIGSEGV" in printed
    assert "in climb" in entries()["3-mode=crashes/seed-0"]["error"]
    row = read_metrics("sweep/2-mode=good/seed-0")[0]
    assert row["warm"]
    assert row["cores"] <= max(os.cpu_count() // 3, 1)


def test_a_search_prunes_survives_a_kill_and_ends_on_fresh_seeds():
    Path("hill.py").write_text(HILL)
    flags = "--main=hill.main", "--vary=user.height=0.0..10.0", "--trials=11", "--seeds=2", "--jobs=1"
    Path("broken").touch()
    assert (
        "every run of the sweep failed"
        in ditask("sweep", *flags[:2], "--trials=1", *flags[3:], "--sweep-dir=sweep", code=1).stderr
    )
    Path("broken").unlink()
    kill_when_held(*flags, "--resume")
    ditask("sweep", *flags, "--sweep-dir=sweep", "--resume")
    result = ding_like.sweep(
        vary={"user.height": "0.0..10.0"}, main="hill.main", trials=11, seeds=2, jobs=1, sweep_dir="what? 100%"
    )
    assert result["runs"] == list(entries().values())

    trials = [it for it in result["runs"] if it["name"].startswith("trials/")]
    pruned = [it for it in trials if it["status"] == "pruned"]
    assert (len(trials), {it["steps"] for it in pruned}) == (11, {20})
    assert read_json(f"sweep/{pruned[0]['name']}/summary.json")["status"] == "pruned"
    assert result["best"] == max(trials, key=lambda it: it["score"])["settings"]
    assert yaml.safe_load(Path("sweep/best.yaml").read_text()) == {"user": {"height": result["best"]["user.height"]}}
    best, default = json.loads(ditask("compare", "sweep", "--json").stdout)
    assert (best["settings"], default["settings"]) == (result["best"], {"user.height": 0})
    assert best["seeds"] == default["seeds"] == [1, 2]


class InThisProcess:
    """A scheduler for the check alone, which spares each case the import of torch."""

    def run(self, jobs):
        for job in jobs:
            try:
                job.end(Message("returned", job.fn(None)))
            except Exception as error:
                job.end(Message("failed", Failure.of(error)))


@pytest.fixture
def checked(monkeypatch):
    def run_here(main, options):
        with using_options(options):
            main()

    def checked(given):
        definition = Definition.of({"config": {"algo": "ppo", "env": {"id": "CartPole-v1"}}} | given, {})
        return check(definition, program.Program.of(definition, Path(), None), InThisProcess())

    Path("hill.py").write_text(HILL)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(program, "run_here", run_here)
    monkeypatch.setattr(program, "in_package", lambda package, main: main())
    return checked


def test_a_range_is_whole_only_where_fractions_make_no_sense(checked):
    fractions = {"learn.gae_lambda": "0..1", "user.height": "0..10", "user.wind": "0..1"}
    whole = {"learn.epochs": "1..2", "collect.n_sample": "1e2..1e3", "user.layers": "1..4"}
    assert checked({"vary": fractions | whole, "main": "hill.main", "trials": 1}).whole_numbers == set(whole)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"vary": {"learn.epoch": [1, 2]}}, "Did you mean 'learn.epochs'"),
        ({"vary": {"learn.epochs": [1, 0]}}, "learn.epochs"),
        ({"vary": {"learn.epochs": "0..4"}, "trials": 3}, "learn.epochs"),
        ({"vary": {"replay.size": [5000, 9000]}}, "ppo does not use the config key replay.size"),
        ({"vary": {"algo": ["ppo", "dqn"], "learn.clip_ratio": [0.1, 0.2]}}, "dqn does not use"),
        ({"vary": {"model.rnn_size": [8, 16]}}, "nothing without model.rnn"),
        ({"vary": {"user.x": [1, 2]}}, "nothing without code of your own"),
        ({"vary": {"log.every": [1, 2]}}, "give the same result"),
        ({"vary": {"learn.discount": "0.9,9e-1"}}, "give the same result"),
        ({"vary": {"env.id": ["Nope-v0", "Nope-v1"]}, "config": {"algo": "ppo"}}, "Nope"),
        ({"vary": {"user.hieght": [1, 2]}, "main": "hill.main"}, "Did you mean 'height'"),
        ({"vary": {"user.fixed": [1, 2]}, "main": "hill.main"}, "the script sets it after compile_config"),
    ],
)
def test_a_key_that_is_wrong_or_does_nothing_is_refused(given, words, checked):
    with pytest.raises(ConfigError, match=words):
        checked(given)


NOTEBOOK = """
import os
import gymnasium, ding_like
from ding_like.errors import ConfigError
from tests.toys import Counting

class Mine(Counting):
    pass

gymnasium.register("Mine-v0", Mine)
config = {"algo": "ppo", "max_env_step": 64, "collect": {"n_sample": 64}, "eval": {"episodes": 1}}
try:
    ding_like.sweep(config, {"env.id": ["Mine-v0"], "replay.size": [5000, 9000]})
except ConfigError:
    print(os.listdir("runs"))
print([it["status"] for it in ding_like.sweep(config, {"env.id": ["Mine-v0", "__main__:Mine"]}, seeds=1)["runs"]])
"""


def test_a_notebooks_own_env_reaches_the_runs_and_a_refused_sweep_leaves_nothing():
    assert run(sys.executable, "-c", NOTEBOOK).stdout.splitlines() == ["[]", "['finished', 'finished']"]
