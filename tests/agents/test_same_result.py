"""Several agents have the promises of one: any layout, any manager, and any crash give the same result."""

import os
import signal
from pathlib import Path

import pytest

import ding_like
from ding_like.errors import NodeError
from ding_like.framework import Role, tag
from ding_like.framework.runtime.held_snapshots import HeldSnapshots
from ding_like.values.packing import Snapshot
from tests.agents import games
from tests.pipelines import Crash, outcome
from tests.support import ditask, read_json, write_config

HERE = "tests.agents.test_same_result"
BOARD = "pettingzoo.classic.tictactoe_v3:env"
POOL = {"every": 128, "pool": 2, "latest": 0.3}
QUICK = ("n-step",)
MEMORY = {"rnn": "gru", "rnn_size": 8}
SEQUENCES = {"sequence_length": 4, "batch_size": 32}
CONFIGS = {
    "turns": games.config("ppo", "InTurns", model=MEMORY, collect={"max_policy_lag": 1}, env={"normalize": True}),
    "n-step": games.config("dqn", "InTurns", replay={"nstep": 3, "prioritized": True, "warmup": 50}),
    "mappo": games.config("mappo", "AtOnce", env={"kwargs": {"mouse_glides": True}}, learn={"compile": True}),
    "qmix": games.config("qmix", "WithState", model=MEMORY, learn=SEQUENCES, replay={"warmup": 50}),
    "mixed": games.config(
        "ppo",
        "AtOnce",
        agents={
            "policies": {"cat_0": "idle", "cat_1": "tests.agents.games:any_legal"},
            "train": ["cat_2", "mouse"],
            "settings": {"mouse": {"algo": "dqn", "replay": {"warmup": 50}, "learn": {"updates": 2}}},
        },
    ),
    "foraging": games.config("qmix", "lbforaging:Foraging-5x5-2p-2f-v3", env={"kwargs": {"max_episode_steps": 7}}),
    "self-play": games.config("ppo", BOARD, agents={"self_play": POOL}, collect={"max_policy_lag": 1}),
    "self-play dqn": games.config("dqn", BOARD, agents={"self_play": POOL}, model=MEMORY, learn=SEQUENCES),
}


@tag(Role.LEARNER, reads=["env_step"])
def stop_once(ctx):
    for order in Path().glob("stop-*"):
        if ctx.env_step >= int(order.name[5:]):
            is_kill = order.read_text()
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL) if is_kill else None
            raise Crash


def stored(name, run_dir):
    saves = {"every": None, "every_s": 1e-9}
    return CONFIGS[name] | {"run_dir": run_dir, "checkpoint": saves, "use": f"{HERE}:stop_once"}


@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in CONFIGS])
def test_after_two_crashes(name):
    whole = ding_like.train(stored(name, "whole"))
    for step, resume in ((256, False), (448, True)):
        Path(f"stop-{step}").touch()
        with pytest.raises(Crash):
            ding_like.train(stored(name, "run"), resume=resume)
    assert whole["train_iter"]
    assert outcome(ding_like.train({"run_dir": "run"}, resume=True)) == outcome(whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["turns", "qmix", "mixed", "self-play", "self-play dqn"])
def test_after_a_kill_on_four_workers_and_a_resume_on_five(name):
    whole = ding_like.train(stored(name, "whole"))
    Path("stop-384").write_text("kill")
    with pytest.raises(NodeError, match="SIGKILL"):
        ding_like.train(stored(name, "run"), 4)
    assert outcome(ding_like.train({"run_dir": "run"}, 5, resume=True)) == outcome(whole)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["InTurns", "AtOnce"])
def test_in_worker_processes_and_with_failing_envs(game):
    def hash_under(manager):
        env = {"manager": manager, "kwargs": {"fails": 0.02}, "max_retry": 20, "per_worker": 4, "eval_num": 1}
        return ding_like.train(games.config("dqn", game, env=env, replay={"nstep": 2}))["weights_sha256"]

    assert hash_under("base") == hash_under("subprocess")


@pytest.mark.slow
def test_two_learners_share_each_policys_minibatches():
    ditask(
        "train", "--config", write_config(CONFIGS["mixed"]), "--roles", "learner*2,evaluator+collector", "--run-dir=two"
    )
    one = ding_like.train(CONFIGS["mixed"])
    assert read_json("two/summary.json")["train_iter"] == one["train_iter"]


def test_a_snapshot_travels_once_at_any_depth():
    sender, receiver, (old, new) = HeldSnapshots(), HeldSnapshots(), (Snapshot(1, "old"), Snapshot(1, "new"))

    def send(fields):
        sent, unchanged = sender.leave_out(fields)
        assert receiver.put_back(sent, unchanged) == fields
        return sent

    assert send({"pool": {0: {"weights": old}}}) == {"pool": {0: {"weights": old}}}
    assert send({"other": 1}) == {"other": 1}
    assert send({"pool": {0: {"weights": old}, 1: new}}) == {"pool": {0: {"weights": None}, 1: new}}
    assert send({"pool": {0: {"weights": new}}}) == {"pool": {0: {"weights": new}}}
    assert send({"pool": {1: new}}) == {"pool": {1: new}}
