import copy
import sys

import pytest
import torch
from torch import nn

from ding_like.errors import PipelineError
from ding_like.policy.tape import Tape
from ding_like.policy.update import UpdateStep
from ding_like.policy.weights import FlatWeights
from tests.pipelines import train
from tests.support import run, short
from tests.toys import NormedNet


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.1, 100.0])
def test_steps_equal_those_of_torchs_adam_and_clipping(capture, max_norm):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    theirs = copy.deepcopy(ours)
    step = UpdateStep(lambda batch: (ours(batch["x"]).square().mean(), {}), FlatWeights(ours), max_norm, 1e-5, capture)
    adam = torch.optim.Adam(theirs.parameters(), eps=1e-5)
    for index in range(20):
        x, rate = torch.randn(4 + index % 6, 3), 1e-2 / (index + 1)
        measured = step({"x": x}, rate)
        adam.zero_grad()
        adam.param_groups[0]["lr"] = rate
        loss = theirs(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or float("inf"))
        adam.step()
        torch.testing.assert_close(measured, torch.stack([loss, norm]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("algo", "env", "model"),
    [
        ("ppo", "CartPole-v1", None),
        ("ppo", "Pendulum-v1", None),
        ("ppo", "CartPole-v1", NormedNet),
        ("dqn", "CartPole-v1", None),
        ("dqn", "FrozenLake-v1", None),
        ("dqn", "CartPole-v1", NormedNet),
    ],
)
def test_a_captured_update_trains_exactly_as_an_eager_one(algo, env, model, monkeypatch):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda self: (replays.append(1), replay(self)))
    learn = {"clip_ratio": {"start": 0.01, "end": 0}, "entropy_weight": 0.01}
    eager = train(short(algo, env={"id": env}, learn={**learn, "compile": False}), model=model)
    assert not replays
    captured = train(short(algo, env={"id": env}, learn={**learn, "compile": True}), model=model)
    assert len(replays) >= captured["train_iter"] - 2
    assert captured["weights_sha256"] == eager["weights_sha256"]


def test_auto_runs_a_users_module_on_every_step():
    class Counted(NormedNet):
        calls = 0

        def forward(self, obs):
            Counted.calls += torch.is_grad_enabled()
            return super().forward(obs)

    assert train(short("ppo"), model=Counted)["train_iter"] == Counted.calls


def test_a_model_that_reads_a_value_falls_back_with_one_notice(caplog):
    class Peeking(NormedNet):
        def forward(self, obs):
            return super().forward(obs * (2 if obs.sum().item() > 0 else 1))

    hashes = {train(short("ppo", learn={"compile": mode}), model=Peeking)["weights_sha256"] for mode in (True, False)}
    assert len(hashes) == 1
    assert caplog.text.count("cannot be captured") == 1


def test_a_constant_that_is_written_into_starts_afresh_on_replay():
    x = torch.ones(2)
    with Tape() as tape:
        total = torch.zeros(2).add_(x) + torch.tensor([5.0, 5.0]).mul_(x)
        total[0] += 1
    x.fill_(2)
    tape.replay()
    tape.replay()
    assert total.tolist() == [13, 12]


def test_training_does_not_import_the_compiler():
    code = f"import sys, ding_like; ding_like.train({short('ppo')}); assert 'torch._dynamo' not in sys.modules"
    assert "Finished" in run(sys.executable, "-c", code).stderr


def test_a_setting_that_a_middleware_changes_takes_effect_under_capture():
    def edit(steps, policy):
        steps.append(lambda ctx: setattr(policy.cfg.learn, "entropy_weight", 0.1 * (ctx.total_step + 1)))

    eager, captured = (train(short("ppo", learn={"compile": mode}), edit) for mode in (False, "auto"))
    assert eager["weights_sha256"] == captured["weights_sha256"] != train(short("ppo"))["weights_sha256"]


def test_a_constant_that_is_read_and_then_written_starts_afresh_too():
    x = torch.ones(1)
    with Tape() as tape:
        total = torch.zeros_like(x)
        total += x + total
    tape.replay()
    assert total.item() == 1


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.nonzero, bool])
def test_every_way_to_read_a_value_is_an_obstacle(read):
    with Tape() as tape:
        read(torch.ones(1))
    assert tape.obstacle


@pytest.mark.parametrize("mode", [False, True])
def test_a_parameter_whose_data_is_rebound_goes_on_training(mode):
    def clamping(in_place):
        def edit(steps, policy):
            def clamp(ctx):
                weight = policy.model.actor.weight
                weight.data = weight.data.clamp_(-1e-3, 1e-3) if in_place else weight.data.clamp(-1e-3, 1e-3)

            steps.append(clamp)

        return train(short("ppo", learn={"compile": mode}), edit)["weights_sha256"]

    assert clamping(in_place=False) == clamping(in_place=True)


def test_a_replaced_parameter_is_an_error():
    def edit(steps, policy):
        steps.append(lambda ctx: setattr(policy.model.actor, "bias", nn.Parameter(torch.zeros(2))))

    with pytest.raises(PipelineError, match="'bias' was replaced"):
        train(short("ppo"), edit)
