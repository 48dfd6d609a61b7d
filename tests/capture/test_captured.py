"""Training under `learn.compile`, against the eager update."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from ding_like.capture import library
from ding_like.learning.capture_choice import why_not_captured
from ding_like.policy import DQNPolicy
from tests.nets import NormedNet
from tests.pipelines import Crash, build_policy, resume, train, weights_of
from tests.support import short

FOR_PPO = {"clip_ratio": {"start": 0.2, "end": 0}, "entropy_weight": 0.01}
CASES = {
    "ppo": ("ppo", {}, None),
    "continuous": ("ppo", {"env": {"id": "Pendulum-v1", "normalize": True}}, None),
    "mask": ("ppo", {"env": {"id": "tests.envs.specimens:Masked"}}, None),
    "cnn": ("ppo", {"env": {"id": "tests.envs.specimens:pictures"}, "max_env_step": 256}, None),
    "lstm": ("ppo", {"model": {"rnn": "lstm"}, "max_env_step": 256}, None),
    "lstm encoder": ("ppo", {"env": {"id": "tests.toys:Rows"}, "model": {"encoder": "lstm"}}, None),
    "own model": ("ppo", {}, NormedNet),
    "dqn": ("dqn", {}, None),
    "dqn, one-hot": ("dqn", {"env": {"id": "FrozenLake-v1"}}, None),
    "dqn, frames": ("dqn", {"env": {"id": "tests.toys:Film"}, "max_env_step": 192}, None),
    "dqn, own model": ("dqn", {}, NormedNet),
    "a2c": ("a2c", {}, None),
    "impala": ("impala", {"env": {"id": "Pendulum-v1"}}, None),
    "sac": ("sac", {"max_env_step": 384}, None),
    "td3, n-step, prioritised": ("td3", {"replay": {"nstep": 3, "prioritized": True}, "max_env_step": 384}, None),
}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)


def trained(mode, algo="ppo", changes=None, model=None, each_iteration=lambda ctx, policy: None):
    """The summary, with the number of steps that were replayed."""
    policies = []

    def edit(steps, policy):
        policies.append(policy)
        steps.append(lambda ctx: each_iteration(ctx, policy))

    learn = {"learning_rate": {"start": 1e-3, "end": 0}, **(FOR_PPO if algo == "ppo" else {})}
    learn |= {"compile": mode, **(changes or {}).get("learn", {})}
    summary = train(short(algo, **(changes or {}) | {"learn": learn}), edit, model)
    return summary | {"replays": policies[0].learn_mode._steps[0].take.replays}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_captured_update_trains_as_an_eager_one(case, request, caplog):
    eager, captured = trained(False, *CASES[case]), trained(True, *CASES[case])
    assert (eager["replays"], caplog.text) == (0, "")
    assert captured["replays"] >= captured["train_iter"] - 4
    torch.testing.assert_close(weights_of(captured), weights_of(eager), atol=1e-4, rtol=0)

    request.getfixturevalue("no_compiler")
    eager, in_torch = trained(False, *CASES[case]), trained(True, *CASES[case])
    assert (in_torch["weights_sha256"], in_torch["replays"]) == (eager["weights_sha256"], captured["replays"])
    assert caplog.text.count("no C compiler") == 1


@pytest.mark.parametrize("case", ["ppo", "continuous", "dqn", "a2c"])
def test_a_stock_step_never_returns_to_python(case):
    def check(ctx, policy):
        tapes.extend(it.tape for it in policy.learn_mode._steps[0].take._recordings.values())

    tapes = []
    trained(True, *CASES[case], each_iteration=check)
    assert {tuple(tape.left_to_torch) for tape in tapes} == {()}


class Own(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("changes", "parts", "captured"),
    [
        ({}, {}, True),
        ({"max_env_step": 640}, {}, False),
        ({}, {"encoder": nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU())}, True),
        ({}, {"encoder": Own(4, 8)}, True),
        ({}, {"model": NormedNet()}, True),
        ({"env": {"id": "tests.toys:Film"}, "learn": {"batch_size": 256}}, {}, True),
        ({"env": {"id": "tests.toys:Film"}, "learn": {"batch_size": 256, "precision": "bf16"}}, {}, False),
        ({"env": {"id": "tests.toys:Film"}, "learn": {"batch_size": 50_000}}, {}, False),
    ],
)
def test_auto_captures_long_runs_of_small_networks(changes, parts, captured):
    policy = build_policy(short("dqn", **{"max_env_step": 10_000, **changes}), **parts)
    assert (why_not_captured(policy, torch.device("cpu")) is None) is captured


IN_TRAIN_MODE = {"learn": {"train_mode": True}}


def counts(self):
    self.calls += self.training
    return 1 + self.calls / 100


def replaces_a_buffer(self):
    if self.training:
        self.level = self.level * 0.9
    return self.level


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda self: 2 if self.head.bias.sum().item() > 0 else 1, "it calls aten._local_scalar_dense"),
        (counts, "it changes Stateful.calls"),
        (replaces_a_buffer, "it changes Stateful._buffers"),
        (lambda self: 1 + self.training * self.rng.random(), "it uses Stateful.rng"),
        (lambda self: 1 + self.training * self.old_rng.rand(), "it uses Stateful.old_rng"),
        (lambda self: 1 + self.training * self.plain_rng.random(), "it uses Stateful.plain_rng"),
        (lambda self: 1 + 0 * random.random(), "it uses random.random"),
        (lambda self: 1 + 0 * np.random.rand(), "it uses numpy.random.rand"),
    ],
)
def test_a_model_that_depends_on_python_trains_eagerly_with_one_notice(factor, reason, caplog, no_compiler):
    class Stateful(NormedNet):
        def __init__(self):
            super().__init__()
            self.calls, self.rng = 0, np.random.default_rng(0)
            self.old_rng, self.plain_rng = np.random.RandomState(0), random.Random(0)
            self.register_buffer("level", torch.ones(()))

        def forward(self, obs):
            return super().forward(obs * factor(self))

    assert len({trained(mode, model=Stateful, changes=IN_TRAIN_MODE)["weights_sha256"] for mode in (True, False)}) == 1
    assert caplog.text.count("runs eagerly") == caplog.text.count(reason) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: setattr(policy.cfg.learn, "entropy_weight", 0.5),
        lambda policy: setattr(policy.cfg.learn, "max_grad_norm", 1e-3),
        lambda policy: setattr(policy.model.body[3], "p", 0.7),
        lambda policy: policy.model.body.eval(),
        lambda policy: policy.model.head.register_forward_hook(lambda module, given, out: out * 2),
        lambda policy: policy.model.head.weight.register_hook(lambda grad: -grad),
        lambda policy: policy.model.head.register_full_backward_hook(lambda module, given, out: (-given[0],)),
    ],
)
@pytest.mark.slow
def test_what_a_middleware_changes_takes_effect_and_is_recorded_anew(change, no_compiler):
    def once(ctx, policy):
        if ctx.total_step == 1:
            change(policy)

    run = partial(trained, model=NormedNet, changes=IN_TRAIN_MODE)
    eager, captured = (run(mode, each_iteration=once) for mode in (False, True))
    assert captured["weights_sha256"] == eager["weights_sha256"] != run(False)["weights_sha256"]
    assert captured["replays"] > 8  # which is what the first two iterations have


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.model.critic.register_forward_hook(lambda module, given, out: out + random.random()),
        lambda policy: policy.model.actor.weight.register_hook(lambda grad: grad * random.random()),
        lambda policy: setattr(policy.cfg.learn, "compile", False),
    ],
)
def test_a_hook_on_a_stock_model_ends_an_automatic_capture(change, no_compiler):
    def once(ctx, policy):
        if ctx.total_step == 1:
            random.seed(0)
            change(policy)

    eager, captured = (trained(it, changes={"max_env_step": 1280}, each_iteration=once) for it in (False, "auto"))
    assert (captured["weights_sha256"], captured["replays"]) == (eager["weights_sha256"], 8)


def test_a_users_algorithm_may_anneal_an_attribute(no_compiler, monkeypatch):
    class Annealed(DQNPolicy):
        def before_updates(self, env_step):
            super().before_updates(env_step)
            self.weight = 1 + env_step // 400

        def loss(self, batch, progress):
            loss, measured = super().loss(batch, progress)
            return loss * self.weight, measured

    monkeypatch.setattr("tests.pipelines.policy_class", lambda algo: Annealed)
    eager, captured = trained(False, "dqn"), trained(True, "dqn")
    assert captured["weights_sha256"] == eager["weights_sha256"]
    assert captured["capture"]["update"] == {
        "calls": captured["train_iter"],
        "replays": captured["train_iter"] - 3,
        "recordings": 2,
    }


class Scheduled(DQNPolicy):
    """Each iteration changes an attribute that the loss reads, or one that it does not read."""

    def before_updates(self, env_step):
        super().before_updates(env_step)
        self.synced, kind = env_step, self.cfg.user.kind
        self.weight = {"unread": 1.0, "number": 1 + env_step / 400, "tensor": torch.tensor(1 + env_step / 400)}[kind]

    def loss(self, batch, progress):
        loss, measured = super().loss(batch, progress)
        return loss * self.weight, measured


def scheduled(kind, **changes):
    config = short("dqn", user={"kind": kind}, max_env_step=1280, checkpoint={"every": 64}, **changes)
    return config | {"algo": f"{__name__}:Scheduled"}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "recordings"), [("unread", 1), ("tensor", 1), ("number", 6)])
def test_only_a_changed_value_that_the_loss_reads_costs_a_recording(kind, recordings, no_compiler):
    captured, eager = (train(scheduled(kind, learn={"compile": it})) for it in ("auto", False))
    assert captured["weights_sha256"] == eager["weights_sha256"]
    report = captured["capture"]["update"]
    assert report["recordings"] == recordings
    assert report.get("why_not") == ("Scheduled.weight keeps changing" if kind == "number" else None)


@pytest.mark.parametrize(
    ("kind", "stop"), [("tensor", 4), ("number", 4), pytest.param("number", 12, marks=pytest.mark.slow)]
)
def test_a_resume_replays_the_same_steps(kind, stop):
    def crash(ctx):
        if ctx.total_step == stop:
            raise Crash

    with pytest.raises(Crash):
        train(scheduled(kind, run_dir="run"), lambda steps, policy: steps.append(crash))
    resumed, whole = resume(scheduled(kind, run_dir="run")), train(scheduled(kind))
    assert (resumed["weights_sha256"], resumed["capture"]) == (whole["weights_sha256"], whole["capture"])
