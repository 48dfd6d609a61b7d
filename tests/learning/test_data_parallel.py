"""Several learners."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from ding_like.errors import ConfigError, NodeError, PipelineError
from ding_like.framework import Parallel, Role, scope, tag, task
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.framework.parallel.transport.router import Router, current_router
from ding_like.learning import device as devices
from ding_like.learning.data_parallel import members, shared_memory
from ding_like.learning.data_parallel.process_group import ProcessGroup, WireStore
from ding_like.learning.device import allowed_gpus, assign_gpus
from ding_like.learning.minibatch_share import share_of
from tests.framework.parallel.launch.test_recovery import ENDS, first_time
from tests.pipelines import resume, train, weights_of
from tests.support import DITASK, ditask, read_json, read_metrics, short, started, write_config

pytestmark = pytest.mark.slow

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

    with pytest.raises(PipelineError, match="share the gradient steps of a Trainer"):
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


def show_gpus(patch, uuids):
    """Stand-ins for the GPUs that a process sees. Each letter is a UUID."""
    patch.setattr(torch.cuda, "is_available", lambda: bool(uuids))
    patch.setattr(torch.cuda, "device_count", lambda: len(uuids))
    patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=uuids[index]))
    patch.setattr(devices, "_multiply_on", lambda gpu: None)


@pytest.mark.parametrize(
    ("name", "leads", "seen", "due"),
    [
        pytest.param("auto", "a", ["abc", "abc"], [1, 2], id="one launcher"),
        pytest.param("cuda:1", "b", ["abc", "def"], [2, 1], id="from learn.device, on two hosts"),
        pytest.param("auto", "a", ["b", "c"], [0, 0], id="one for each task"),
        pytest.param("auto", "a", ["ba", "abc"], [0, 2], id="in another order"),
        pytest.param("auto", "a", ["abc", "b"], [2, 0], id="one has no choice"),
        pytest.param("cuda:1", "b", ["abc", "abc"], "learner 2 .* the 2 that it sees are taken", id="too few"),
        pytest.param("auto", "a", ["a"], "learner 1 .* are taken", id="two containers with one GPU"),
        pytest.param("auto", "a", ["b", ""], "learner 2 .* it sees none", id="none"),
    ],
)
def test_each_learner_gets_a_gpu_of_its_own(name, leads, seen, due, monkeypatch):
    allowed = []
    for uuids in seen:
        show_gpus(monkeypatch, uuids)
        allowed.append(allowed_gpus(name))
    if isinstance(due, str):
        with pytest.raises(ConfigError, match=due):
            assign_gpus(leads, allowed)
    else:
        assert assign_gpus(leads, allowed) == due


def test_learners_that_each_see_their_own_gpu_as_number_0_take_it():
    def main():
        router, patch = current_router(), pytest.MonkeyPatch()
        show_gpus(patch, ["a", "b", "bc"][router.node_id])
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        patch.setattr(members, "ProcessGroup", lambda store, seat, host, device: str(device))
        policy = SimpleNamespace(cfg=SimpleNamespace(learn=SimpleNamespace(device="cuda")))
        learner = SimpleNamespace(policy=policy, device=torch.device("cuda:0"), join=None)
        scope.running_scope.set(scope.Scope())
        member = (members.Assistant if router.node_id else members.Leader)(learner, router, [0, 1, 2], 0)
        member.assemble()
        return member.group

    assert Parallel.runner(3)(main) == ["cuda:0", "cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("host", "given", "due"),
    [
        ("127.0.0.1", None, "=lo"),
        ("127.0.1.1", None, "=lo"),
        ("localhost", None, "=lo"),
        ("10.0.1.5", None, "=eth1"),
        ("10.0.1.5", "ib", "ib"),
        ("10.9.9.9", None, None),
    ],
)
def test_nccl_is_told_the_runs_interface_unless_the_user_has_named_one(host, given, due, monkeypatch):
    addresses = {"eth0": "10.0.0.5", "eth1": "10.0.1.5", "lo": "127.0.0.1"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=it)] for name, it in addresses.items()}
    told = []

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *args):
            told.append(os.environ.get("NCCL_SOCKET_IFNAME"))

    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": given} if given else {})
    ProcessGroup(None, Seat(), host, torch.device("cuda:0"))
    assert told == [due]


def test_every_learner_shuts_its_group_down_at_the_end_and_aborts_it_after_an_error():
    def main():
        calls, gloo = [], torch.distributed.ProcessGroupGloo
        members.meet_on_one_host = lambda *args: None
        gloo.shutdown, gloo.abort = lambda _: calls.append("shutdown"), lambda _: calls.append("abort")

        def sockets():
            return {it.laddr for it in psutil.Process().net_connections("tcp")}

        def fail(steps, policy):
            policy.before_updates = lambda env_step: 1 / 0

        before, kept = sockets(), []
        train(short("ppo", max_env_step=128), lambda steps, policy: kept.append(policy))
        left_open = sockets() - before
        with pytest.raises(ZeroDivisionError):
            train(short("ppo", max_env_step=128), fail)
        return calls, left_open

    assert Parallel.runner(2, roles="learner+evaluator+collector,learner")(main) == [(["shutdown", "abort"], set())] * 2


def test_three_learners_get_the_same_bits_through_shared_memory_and_through_gloo():
    def main(is_nearby):
        shared_memory.SLOT_BYTES, kinds = 1024, []  # so that each vector takes several turns
        if not is_nearby:
            members.meet_on_one_host = lambda *args: None

        def note_group(steps, policy):
            steps.append(lambda ctx: kinds.append(type(policy.learn_mode.team.group).__name__))

        summary = train(short("sac", learn={"compile": True}), note_group)
        return summary and (summary["weights_sha256"], summary["train_iter"], kinds[0])

    near, far = (Parallel.runner(3, roles="learner+evaluator+collector,learner*2")(main, it)[0] for it in (True, False))
    assert near == (*far[:2], "SharedMemoryGroup")
    assert (far[1] > 5, far[2]) == (True, "ProcessGroup")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_group_carries_tensors_of_any_type(device):
    router = Router(Connections(0, launch_id(bytes(12), 0), "tcp://127.0.0.1:0", b"token"), [0], "mesh", 30)
    try:
        group = ProcessGroup(WireStore(router, [0], "store"), Seat(), router.host, torch.device(device))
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
        group.close(orderly=True)
    finally:
        router.close(NodeError("the test is over"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_gpus_learn_as_one_does():
    config = short("ppo", max_env_step=128, learn={"device": "cuda", "batch_size": 128, "epochs": 1})
    shared = Parallel.runner(2, roles="learner+evaluator+collector,learner")(train, config)[0]
    for name, due in weights_of(train(config)).items():
        np.testing.assert_allclose(weights_of(shared)[name], due, atol=1e-4)
