"""A middleware, a model or an encoder of the user's, named in the config."""

import json

import numpy as np
import onnxruntime
import pytest
from torch import nn

import ding_like
from ding_like.config import compile_config
from ding_like.entry import evaluation
from ding_like.entry.placement import place_for
from ding_like.errors import ConfigError, StopTraining
from ding_like.framework import Role, tag, task
from ding_like.run import read_checkpoint
from tests.pipelines import build_policy, train, weights_of
from tests.quizzes import quiz
from tests.support import read_metrics, short

RND = "ding_like.example.rnd:novelty_bonus"


def here(name):
    return f"{__name__}:{name}"


class Net(nn.Module):
    def __init__(self, spaces):
        super().__init__()
        self.layer = nn.Linear(spaces.observation.shape[0], 3)

    def forward(self, obs):
        out = self.layer(obs)
        return {"logits": out[:, :2], "value": out[:, 2]}


def encoder(cfg):
    return nn.Linear(2, cfg.user.width)


def needs_more(cfg, depth):
    raise AssertionError


def untagged(ctx):
    raise AssertionError


@tag(Role.LEARNER, reads=["trajectories"], writes=["trajectories"])
def reverse_rewards(ctx):
    ctx.trajectories.reward = -ctx.trajectories.reward


def harder_later(collector_env):
    @tag(Role.COLLECTOR, reads=["env_step"])
    def set_stage(ctx):
        collector_env.set_attr("stage", 2)
        task.log({"stage": collector_env.call("stage")[0]})

    return set_stage


@pytest.mark.parametrize(
    ("model", "weight", "shape"),
    [({"module": here("Net")}, "layer.weight", (3, 2)), ({"encoder": here("encoder")}, "encoder.weight", (7, 2))],
)
@pytest.mark.slow
def test_a_named_network_resumes_evaluates_and_exports_without_a_flag(model, weight, shape):
    config = short("ppo", run_dir="run", env=quiz("Guess"), model=model, user={"width": 7}, use=RND)
    ding_like.train(config | {"max_env_step": 256})
    summary = ding_like.train({"run_dir": "run", "max_env_step": 512}, resume=True)
    assert weights_of(summary)[weight].shape == shape
    assert "NoveltyBonus" in read_checkpoint("run/ckpt/latest.safetensors")["task"]["middleware"]["learner"][0]
    played = evaluation.command("run", None, None, None, False, True, which="latest", model=None, encoder=None)
    assert json.loads(played)["mean_return"] == summary["eval_return"]
    policy, obs = ding_like.load_policy("run"), np.float32([[0, 0], [1, 0]])
    policy.export("policy.onnx")
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})[0].tolist() == [*map(policy.act, obs)]


@pytest.mark.slow
def test_named_parts_give_one_result_on_any_worker_count():
    env = quiz("Stages")
    config = short("ppo", env=env, model={"module": here("Net")}, use=[RND, here("harder_later")])
    one, four = (ding_like.train(config, workers) for workers in (1, 4))
    assert one["weights_sha256"] == four["weights_sha256"]
    assert {row["stage"] for row in read_metrics(four["run_dir"], "stage")} == {2}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_use_gives_the_result_of_a_script_with_that_middleware(algo):
    config = short(algo)
    by_hand = train(config, lambda steps, _: steps.insert(1 + (algo == "dqn"), reverse_rewards))["weights_sha256"]
    assert ding_like.train(config | {"use": [here("reverse_rewards")]})["weights_sha256"] == by_hand
    assert ding_like.train(config)["weights_sha256"] != by_hand


def counter():
    task.field("count", default=0, keep=True)

    @tag(Role.LEARNER, reads=["count"], writes=["count"])
    def count(ctx):
        ctx.count += 1
        task.log({"count": ctx.count})

    return count


def test_a_named_middleware_declares_its_fields():
    summary = ding_like.train(short("ppo", use=here("counter")))
    assert [row["count"] for row in read_metrics(summary["run_dir"], "count")] == [1, 2, 3, 4, 5]


def step(role, reads=(), writes=()):
    return tag(role, reads, writes)(lambda ctx: None)


@pytest.mark.parametrize(
    ("role", "reads", "writes", "place"),
    [
        ("learner", ["env_step"], ["collect_kwargs"], 0),
        ("learner", ["trajectories"], ["trajectories"], 2),
        ("learner", ["train_data"], ["train_data"], 3),
        ("learner", ["train_output"], ["weights"], 4),
        ("learner", ["eval_value"], [], 5),
        ("collector", ["last_eval_value"], [], 0),
        ("collector", ["trajectories"], ["trajectories"], 2),
        ("evaluator", ["env_step"], [], 4),
        ("evaluator", ["eval_output"], [], 5),
        ("labeller", ["trajectories"], ["trajectories"], 2),
    ],
)
def test_a_tag_decides_the_place(role, reads, writes, place):
    pipeline = [
        step("collector", ["weights", "collect_kwargs"], ["trajectories", "env_step"]),
        step("collector"),
        step("learner", ["trajectories"], ["train_data"]),
        step("learner", ["train_data"], ["weights", "train_output"]),
        step("evaluator", ["weights"], ["eval_value", "eval_output", "last_eval_value"]),
    ]
    assert place_for(step(role, reads, writes), pipeline) == place


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use": [here("untagged")]}, "must give a middleware with a tag"),
        ({"use": [here("needs_more")]}, "needs the argument 'depth', but can be given only cfg, spaces, policy"),
        ({"use": ["rnd"]}, "use.0 should be module:name"),
        ({"model": {"encoder": "resnet"}}, "should be auto, mlp, cnn, lstm or module:name"),
        ({"model": {"module": here("Nett")}}, "Did you mean 'Net'"),
        ({"model": {"module": "ding_like.framework:Task"}}, "must give an nn.Module, but gave a Task"),
        ({"model": {"module": here("Net"), "encoder": here("encoder")}}, "each give the network"),
    ],
)
def test_a_wrong_part_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        ding_like.train(short("ppo", **changes))


def test_a_script_cannot_ignore_them():
    with pytest.raises(ConfigError, match="the script's model= each give the network"):
        build_policy(short("ppo", model={"module": here("Net")}), model=nn.Identity())
    ding_like.train(short("ppo", max_env_step=128))
    with pytest.raises(ConfigError, match="this script has its own"):
        compile_config(short("ppo", use=[RND]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_on_eval_can_finish_the_run(workers):
    def stop(row):
        raise StopTraining

    summary = ding_like.train(short("ppo", max_env_step=10_000), workers, stop)
    assert (summary["status"], summary["env_step"]) == ("finished", 512)
    assert ding_like.load_policy(summary["run_dir"], "latest").env_step == 512
