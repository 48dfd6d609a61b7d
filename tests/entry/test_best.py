"""`best`, and each score that is shown, belong to one task."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

import ding_like
from ding_like.entry import cli
from ding_like.framework import Role, tag
from ding_like.run import read_checkpoint
from ding_like.run.checkpoint import write_checkpoint
from ding_like.system.interrupts import handling_signals
from tests.pipelines import train
from tests.quizzes import quiz
from tests.support import short

STAGES = {"run_dir": "run", "learn": {"learning_rate": 3e-3, "entropy_weight": 0.1}, "eval": {"every": 128}}


@pytest.fixture
def evaluate(monkeypatch):
    """`ditask eval run`, in this process."""
    monkeypatch.setattr("faulthandler.enable", lambda: None)

    def call(*flags, code=0):
        with handling_signals(lambda *_: None):  # which puts back the handlers that the command sets
            result = CliRunner().invoke(cli.main, ["eval", "run", *flags], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in flags else result.output

    return call


def scores_in_files():
    return {path.stem: read_checkpoint(path)["eval_return"] for path in Path("run/ckpt").glob("best*")}


def test_a_resume_on_another_task_starts_best_afresh(evaluate):
    ding_like.train(short("ppo", env=quiz("Stages"), **STAGES | {"eval": {"every": 128, "stop_value": 5}}))
    later = {"run_dir": "run", "max_env_step": 4096, "env": {"kwargs": {"stage": 2}}}
    summary = ding_like.train(later, resume=True)
    assert scores_in_files() == {"best": 5, "best-task-1": 50}
    assert summary["best_eval_return"] == evaluate("--json")["mean_return"] == 5


def test_a_resume_on_the_same_task_keeps_best():
    ding_like.train(short("ppo", env=quiz("Stages"), **STAGES))
    step = ding_like.load_policy("run").env_step
    ding_like.train({"run_dir": "run", "max_env_step": 1024, "learn": {"epochs": 1}}, resume=True)
    assert (scores_in_files(), ding_like.load_policy("run").env_step) == ({"best": 50}, step)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["set_attr", "call"])
def test_so_does_a_middleware_that_changes_the_envs_of_the_evaluator(how, evaluate):
    def edit(steps, policy):
        collector, evaluator = steps[0]._envs, steps[3]._envs

        def change(envs):
            def set_stage(ctx):
                stage = 1 if ctx.total_step < 3 else 2
                envs.set_attr("stage", stage) if how == "set_attr" else envs.call("go_to", stage)
                envs.call("report")

            return tag(envs.name)(set_stage)

        steps[3:3] = [tag(Role.EVALUATOR)(change(evaluator))]
        steps[0:0] = [change(collector)]

    summary = train(short("ppo", env=quiz("Stages"), max_env_step=2048, **STAGES), edit)
    assert scores_in_files() == {"best": 5, "best-task-1": 50}
    assert summary["best_eval_return"] == 5
    assert ("with stage=2:" if how == "set_attr" else "with go_to(2):") in evaluate()
    assert evaluate("--json")["mean_return"] == 5


@pytest.mark.parametrize(
    ("env", "is_kept"),
    [(quiz("Delivery"), True), (quiz("Delivery") | {"score_key": "is_success"}, False), (quiz("as_in_cleanrl"), False)],
)
def test_an_earlier_formats_best_stays_only_if_its_score_means_the_same(env, is_kept):
    ding_like.train(short("ppo", run_dir="run", env=env))
    for path in Path("run/ckpt").glob("*.safetensors"):
        state = {name: it for name, it in read_checkpoint(path).items() if name != "eval_task"}
        write_checkpoint(path, state | {"eval_return": 999.0})
    summary = ding_like.train({"run_dir": "run", "max_env_step": 1024}, resume=True)
    assert (summary["best_eval_return"] == 999) == is_kept == ("best-task-1" not in scores_in_files())


def test_eval_says_what_it_plays_and_takes_set(evaluate):
    env = quiz("Split", split="train") | {"eval_kwargs": {"split": "val"}, "info_keys": ["orders"]}
    ding_like.train(short("ppo", run_dir="run", env=env))
    text = evaluate()
    assert "episodes of tests.quizzes:Split(split='val'):\nmean_return 10 " in text
    assert text.endswith("orders 4\n")
    for flags in (["env.eval_kwargs.split=test"], ["env.kwargs.split=test"], ["env={kwargs: {}, eval_kwargs: {}}"]):
        result = evaluate("--json", "--set", *flags)
        assert (result["mean_return"], result["info"], result["env"]) == (15, {"orders": 4}, env["id"])
    assert "model.hidden would change nothing here" in evaluate("--set", "model.hidden=[3]", code=2)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "td3"])
@pytest.mark.slow
def test_every_way_to_play_can_sample(algo, evaluate):
    env, exploring = (
        quiz("Alternate", continuous=algo == "td3"),
        {"dqn": {"eps": {"end": 1.0}}, "td3": {"noise": 100.0}},
    )
    config = short(algo, run_dir="run", env=env, collect=exploring.get(algo, {}), eval={"episodes": 50, "every": None})
    assert ding_like.train(config)["eval_return"] <= 1
    sampled = evaluate("--json", "--sample")["mean_return"]
    assert 2 < sampled < 3
    assert (
        ding_like.train(config | {"run_dir": "other", "eval": {**config["eval"], "sample": True}})["eval_return"]
        == sampled
    )

    policy, obs = ding_like.load_policy("run"), np.zeros(2, np.float32)
    assert 30 < sum(np.sum(policy.act(obs, sample=True)) > 0 for _ in range(100)) < 70
    assert len({float(np.sum(policy.act(obs))) for _ in range(20)}) == 1
    ding_like.load_policy("other").export("policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.zeros((4000, 2), np.float32)})
    assert 0.35 < (actions > 0).mean() < 0.65


@pytest.mark.parametrize(("env", "says_so"), [("Alternate", True), ("Wage", False)])
def test_the_last_lines_say_when_greedy_play_is_far_worse(env, says_so, capsys):
    ding_like.train(short("ppo", env=quiz(env)))
    assert ("greedy actions earn far less" in capsys.readouterr().err) == says_so
