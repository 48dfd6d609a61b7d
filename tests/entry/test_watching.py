"""TensorBoard, `--profile`, `ditask status` and `ditask plot`."""

import json
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ding_like.entry import status
from ding_like.entry.results.curves import Curves
from ding_like.framework import Role, tag, task
from ding_like.run.folder import RunFolder
from tests.pipelines import resume, train
from tests.support import DITASK, ditask, read_json, read_metrics, short, started

pytestmark = pytest.mark.slow


def test_tensorboard_reads_the_metrics_back_without_what_a_resume_undid():
    config = short("ppo", run_dir="run", checkpoint={"every": 256}, eval={"every": 128, "stop_value": 1e9})
    with pytest.raises(ZeroDivisionError):
        train(config, lambda steps, policy: steps.append(lambda ctx: 1 / (ctx.env_step - 512)))
    resume(config)
    events = EventAccumulator("run/tensorboard").Reload()

    scores = {row["env_step"]: row["eval/return"] for row in read_metrics("run", "eval/return")}
    assert len(read_metrics("run", "eval/return")) == 5
    assert [(event.step, event.value) for event in events.Scalars("eval/return")] == list(scores.items())
    returns = [row["collect/return"] for row in read_metrics("run", "collect/return") if row["env_step"] == 256]
    assert {event.step: event.value for event in events.Scalars("collect/return")}[256] == pytest.approx(
        np.mean(returns)
    )
    assert Curves(RunFolder.find("run")).curve("eval/return")[1].tolist() == list(scores.values())
    assert not (Path(train(short("ppo", log={"tensorboard": False}))["run_dir"]) / "tensorboard").exists()


def slow_pipeline():
    @tag(Role.COLLECTOR, writes=["x"])
    def dawdle(ctx):
        time.sleep(0.03)

    @tag(Role.LEARNER, reads=["x"])
    def think(ctx):
        time.sleep(0.01)
        task.finish = ctx.total_step == 20 and "ENDLESS" not in os.environ

    with task.start():
        task.use(dawdle).use(think).run()


SLOW = "--main", f"{__name__}.slow_pipeline"


@pytest.mark.parametrize("workers", [1, 2])
def test_the_profile_gives_each_middlewares_share_on_each_node(workers):
    tables = ditask(*SLOW, "--profile", "--parallel-workers", workers).stderr.split("Time on ")[1:]
    seconds = [{name: float(s) for s, name in re.findall(r"% +([\d.]+) s  (\w+)", table)} for table in tables]
    assert len(tables) == workers
    assert 0.21 <= seconds[0]["think"] < 0.63 <= seconds[-1]["dawdle"]
    assert ("waiting" in seconds[0], "dawdle" in seconds[0]) == (workers == 2, workers == 1)
    assert sum(map(float, re.findall(r"([\d.]+)%", tables[0]))) == pytest.approx(100, abs=0.3)


def status_when(condition):
    deadline = time.monotonic() + 60
    while not (Path("run/nodes.json").exists() and condition(report := status.status_of(RunFolder.find("run")))):
        assert time.monotonic() < deadline
        time.sleep(0.05)  # the files are the only sign that another process gives
    return report


def test_status_follows_a_live_run_to_its_end(monkeypatch):
    monkeypatch.setattr(status, "SILENT_S", 2.0)
    with started(DITASK, *SLOW, "--parallel-workers=2", "--run-dir=run", env={"ENDLESS": "1"}) as launcher:
        learner, collector = status_when(lambda report: all(node["waiting"] for node in report["nodes"]))["nodes"]
        assert (learner["roles"], collector["roles"]) == (["learner"], ["collector"])
        assert learner["waiting"] > collector["waiting"]
        assert ditask("status", "run").stdout.startswith("running")

        os.kill(collector["pid"], signal.SIGSTOP)
        stuck = status_when(lambda report: [node["health"] for node in report["nodes"]] == ["ok", "silent"])
        assert stuck["nodes"][0]["doing"] == "waits for node 1: the collector's reply"
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
    assert [node["health"] for node in status_when(lambda report: report["status"] == "killed")["nodes"]] == [
        "dead"
    ] * 2


def test_status_and_plot_of_a_finished_run():
    summary = train(short("ppo", run_dir="run"))
    report = json.loads(ditask("status", "run", "--json").stdout)
    assert (report["status"], report["env_step"], report["eval_return"]) == ("finished", 640, summary["eval_return"])
    assert report["nodes"] == [read_json("run/nodes.json")[0] | {"health": "ended", "waiting": 0, "doing": None}]
    ditask("plot", "run")
    assert imread("run/curves.png").std() > 0
