"""Several learners on gloo."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ding_like.errors import ConfigError, NodeError, PipelineError
from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.parallel.greeting import launch_id
from ding_like.framework.parallel.router import Router
from ding_like.framework.parallel.switchboard import Switchboard
from ding_like.framework.roles import Seat
from ding_like.policy.device import choose_device
from ding_like.policy.team.group import Group, WireStore
from ding_like.policy.team.shares import share_of
from tests.framework.parallel.test_recovery import ENDS, first_time
from tests.pipelines import resume, train, weights_of
from tests.support import DITASK, ditask, read_json, read_metrics, short, started, write_config

ONE_UPDATE = {
    "ppo": short("ppo", max_env_step=128, learn={"batch_size": 128, "epochs": 1}),
    "ppo, uneven and captured": short("ppo", max_env_step=128, learn={"batch_size": 21, "compile": True}),
    "ppo, recurrent": short("ppo", max_env_step=128, model={"rnn": "lstm"}, learn={"sequence_length": 8}),
    "ppo, normalised": short("ppo", max_env_step=384, env={"id": "Pendulum-v1", "normalize": True}),
    "dqn, by priority": short(
        "dqn", max_env_step=256, replay={"prioritized": True, "nstep": 3}, learn={"batch_size": 33}
    ),
    "dqn, one row": short("dqn", max_env_step=128, replay={"prioritized": True}, learn={"batch_size": 1}),
    "reinforce": short("ppo", max_env_step=128, learn={"epochs": 1})
    | {"algo": "ding_like.example.reinforce:Reinforce"},
    "td3": short("td3", max_env_step=192, learn={"target_noise": 0.0}),
}


def train_each(configs, edit=None, how=train, **parts):
    """For each config, the summary and this node's own weights."""
    results = []
    for config in configs:
        policies = []

        def note(steps, policy, policies=policies):
            policies.append(policy)
            return edit and edit(steps, policy)

        summary = how({**config, "log": {"every": 1}}, note, **parts)
        results.append((summary, nn.utils.parameters_to_vector(policies[0].model.parameters()).detach().numpy()))
    return results


def on_two(*args, **kwargs):
    return Parallel.runner(2, roles="learner+evaluator+collector,learner")(train_each, *args, **kwargs)


def learned(summary):
    return [
        {name: it for name, it in row.items() if "learn/" in name}
        for row in read_metrics(summary["run_dir"], "learn/loss")
    ]


def test_two_learners_keep_the_same_weights_and_learn_as_one_does():
    configs = list(ONE_UPDATE.values())
    for name, (alone, due), (summary, first), (_, second) in zip(
        ONE_UPDATE, train_each(configs), *on_two(configs), strict=True
    ):
        assert np.array_equal(first, second), name
        assert summary["train_iter"] == alone["train_iter"] > 0
        np.testing.assert_allclose(first, due, atol=2e-5, err_msg=name)
        for row, due_row in zip(learned(summary), learned(alone), strict=True):
            assert row == pytest.approx(due_row, rel=1e-4, abs=1e-6), name


def meddle(steps, policy):
    @tag(Role.LEARNER)
    def change(ctx):
        policy.cfg.learn.learning_rate = 1e-3 / (1 + ctx.total_step)
        with torch.no_grad():
            next(policy.model.parameters()).mul_(0.9)

    steps.insert(1, change)


def test_what_a_middleware_changes_on_the_lead_reaches_the_others():
    ((_, due),), ((_, first),), ((_, second),) = train_each([short("ppo")], meddle), *on_two([short("ppo")], meddle)
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, due, atol=1e-4)


def perturb(steps, policy):
    def before_updates(env_step):
        weights = next(policy.model.parameters()).detach()
        weights.add_(torch.randn_like(weights), alpha=0.01)

    policy.before_updates = before_updates


def test_learners_stay_the_same_under_a_hook_that_draws_random_numbers():
    ((_, first),), ((_, second),) = on_two([short("ppo")], perturb)
    assert np.array_equal(first, second)


def test_two_learners_resume_as_one_does():
    train(short("dqn", run_dir="run"))
    shutil.copytree("run", "copy")
    longer = short("dqn", max_env_step=768)
    ((_, due),) = train_each([longer | {"run_dir": "copy"}], how=resume)
    for ((_, weights),) in on_two([longer | {"run_dir": "run"}], how=resume):
        np.testing.assert_allclose(weights, due, atol=2e-5)


def test_three_learners_resume_in_step_and_so_does_one():
    runner, config = Parallel.runner(3, roles="learner+evaluator,learner+collector*2"), short("sac", run_dir="run")
    runner(train_each, [config])
    (summary, first), (_, second), (_, third) = (
        own[0] for own in runner(train_each, [config | {"max_env_step": 960}], how=resume)
    )
    assert np.array_equal(first, second)
    assert np.array_equal(first, third)
    assert summary["train_iter"] == 42
    assert resume(config | {"max_env_step": 1024})["train_iter"] == 45


def test_two_learners_save_when_every_process_is_interrupted_and_go_on_to_solve_cartpole():
    flags = ["--roles=learner*2,collector+evaluator", "--run-dir=run"]
    with started(DITASK, "train", "ppo", "--env=CartPole-v1", "--set=eval.every=null", *flags) as process:
        next(line for line in process.stderr if "/100,000 steps" in line)
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=60)
    assert process.returncode == 143
    saved = read_json("run/summary.json")
    ditask("train", "--resume", "--set=eval.every=2048", *flags)
    assert [row["env_step"] for row in read_metrics("run", "resumed")] == [saved["env_step"]] != [0]
    assert read_json("run/summary.json")["eval_return"] >= 475


def test_a_signal_to_a_further_learner_alone_saves_and_ends_the_run():
    config = write_config(short("ppo", max_env_step=10**9))
    with started(
        DITASK, "train", "--config", config, "--roles=learner+collector+evaluator,learner", "--run-dir=run"
    ) as process:
        next(line for line in process.stderr if " steps" in line)
        os.kill(read_json("run/nodes.json")[1]["pid"], signal.SIGINT)
        process.communicate(timeout=60)
    assert (process.returncode, Path("run/ckpt/latest.safetensors").exists()) == (130, True)


def lose_the_second(steps, policy):
    def before_updates(env_step):
        if task.router.node_id == 1 and env_step == 384 and first_time("lost"):
            ENDS["kill"]()

    policy.before_updates = before_updates


def test_a_lost_learner_is_named_or_made_good_by_a_resume():
    roles, config = "learner+evaluator+collector,learner", short("ppo", checkpoint={"every": 256})
    with pytest.raises(NodeError, match=r"node 1 \(learner\) was killed by SIGKILL in the middleware multistep"):
        Parallel.runner(2, roles=roles)(train, config, lose_the_second)
    Path("lost").unlink()
    summary = Parallel.runner(2, roles=roles, auto_recover=True)(train, config, lose_the_second)[0]
    assert [row["env_step"] for row in read_metrics(summary["run_dir"], "resumed")] == [256]
    assert summary["env_step"] == 640


@pytest.mark.usefixtures("light_nodes")
def test_a_pipeline_without_a_stock_trainer_has_one_learner():
    def main():
        with task.start():
            task.use(tag(Role.LEARNER)(lambda ctx: None)).run(1)

    with pytest.raises(PipelineError, match="share the gradient steps of multistep_trainer"):
        Parallel.runner(2, roles="learner*2")(main)


def test_a_recurrent_minibatch_is_dealt_out_in_whole_sequences():
    batch = {"obs": torch.arange(6), "first": torch.arange(6).view(2, 3), "state": (torch.arange(3),)}
    shares = [share_of(batch, Seat(rank, 2), is_recurrent=True).batch for rank in range(2)]
    assert [share.pop("whole")["obs"].tolist() for share in shares] == [list(range(6))] * 2
    assert json.dumps(shares, default=torch.Tensor.tolist) == json.dumps(
        [
            {"obs": [0, 1, 3, 4], "first": [[0, 1], [3, 4]], "state": [[0, 1]]},
            {"obs": [2, 5], "first": [[2], [5]], "state": [[2]]},
        ]
    )


def test_each_learner_on_a_host_takes_the_next_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [choose_device("auto", 2).index, choose_device("cuda:1", 1).index] == [2, 2]
    with pytest.raises(ConfigError, match="a GPU of its own, but 3 share 2"):
        choose_device("cuda:1", 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_group_carries_tensors_of_any_type(device):
    router = Router(Switchboard(0, launch_id(bytes(12), 0), "tcp://127.0.0.1:0", b"token"), [0], "mesh", 30)
    try:
        group = Group(WireStore(router, [0], "store"), Seat(), router.host, torch.device(device))
        tensors = [
            torch.tensor([True, False, True]),
            torch.tensor(3),
            torch.ones(3, 2, dtype=torch.bfloat16).T,
            torch.ones(0),
        ]
        for got, given in zip(group.spread(tensors), tensors, strict=True):
            assert got.device == torch.device(device)
            assert torch.equal(got.cpu(), given)
        group.add_up(vector := torch.ones(2, device=device))
        assert vector.tolist() == [1, 1]
    finally:
        router.close(NodeError("the test is over"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_gpus_learn_as_one_does():
    config = short("ppo", max_env_step=128, learn={"device": "cuda", "batch_size": 128, "epochs": 1})
    shared = Parallel.runner(2, roles="learner+evaluator+collector,learner")(train, config)[0]
    for name, due in weights_of(train(config)).items():
        np.testing.assert_allclose(weights_of(shared)[name], due, atol=1e-4)
