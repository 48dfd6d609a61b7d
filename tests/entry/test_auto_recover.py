"""`--auto-recover` with the stock middleware."""

from pathlib import Path

import pytest

from ding_like.framework import Parallel, Role, tag, task
from tests.framework.parallel.launch.test_recovery import ENDS, first_time
from tests.pipelines import train
from tests.support import ditask, read_json, read_metrics, short

pytestmark = pytest.mark.slow


def losing(*losses):
    def edit(steps, policy):
        for place, role, step in losses:

            def lose(ctx, step=step):
                if ctx.env_step >= step and task.seat.rank == 0 and first_time(f"lost-{step}"):
                    ENDS["kill"]()

            steps.insert(place, tag(role, reads=["env_step"])(lose))

    return edit


def test_each_role_is_lost_in_turn_and_nodes_json_counts_them():
    config = short("ppo", max_env_step=2048, checkpoint={"every": 256}, run_dir="run")
    edit = losing((4, Role.EVALUATOR, 768), (3, Role.LEARNER, 1408), (1, Role.COLLECTOR, 256))
    summary = Parallel.runner(4, auto_recover=True)(train, config, edit)[0]

    assert (summary["status"], summary["env_step"], summary["train_iter"]) == ("finished", 2048, 96)
    assert [node["restarts"] for node in read_json("run/nodes.json")] == [1, 1, 1, 0]
    assert [row["env_step"] for row in read_metrics("run", "resumed")] == [1280]
    assert [row["env_step"] for row in read_metrics("run", "eval/return")] == list(range(256, 2049, 256))


def test_a_lost_evaluator_changes_no_weight():
    edit = losing((4, Role.EVALUATOR, 256))
    summary = Parallel.runner(3, auto_recover=True)(train, short("ppo"), edit)[0]
    assert Path("lost-256").exists()
    assert summary["weights_sha256"] == train(short("ppo"))["weights_sha256"]


def main():
    train(short("dqn", checkpoint={"every": 128}), losing((-1, Role.LEARNER, 320)))


def test_one_worker_recovers_too():
    done = ditask("--main", f"{__name__}.main", "--auto-recover", "--run-dir=run")
    assert "SIGKILL" in done.stderr
    assert "goes on from its checkpoint at 256 steps" in done.stderr
    assert read_json("run/summary.json")["env_step"] == 640
    assert read_json("run/nodes.json")[0]["restarts"] == 1
