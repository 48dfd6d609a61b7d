import copy
import sys

import pytest
import torch
from torch import nn

from ding_like.capture.captured import Settings
from ding_like.errors import PipelineError
from ding_like.learning.update import Objective, UpdateStep
from ding_like.learning.weights import FlatWeights
from tests.pipelines import train
from tests.support import run, short


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.1, 100.0])
def test_steps_equal_those_of_torchs_adam_and_clipping(capture, max_norm):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    theirs = copy.deepcopy(ours)
    weights = FlatWeights(ours)
    # Out of order, so that they lie in several pieces of the buffer.
    objective = Objective(lambda batch, _: (ours(batch["x"]).square().mean(), {}), list(ours.parameters())[::-1])
    settings = Settings(lambda: None if capture else "off")
    step = UpdateStep(objective, weights, torch.zeros(()), max_norm, (0.8, 0.99, 1e-5), settings)
    adam = torch.optim.Adam(theirs.parameters(), betas=(0.8, 0.99), eps=1e-5)
    for index in range(20):
        x, rate = torch.randn(4 + index % 2, 3), 1e-2 / (index + 1)
        step.learning_rate.set(rate)
        measured = step.take({"x": x})
        adam.zero_grad()
        adam.param_groups[0]["lr"] = rate
        loss = theirs(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or float("inf"))
        adam.step()
        torch.testing.assert_close(measured, torch.stack([loss, norm]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert step.take.replays == 16 * capture


@pytest.mark.slow
def test_training_does_not_import_the_compiler():
    config = short("ppo", learn={"compile": True})
    code = f"import sys, ding_like; ding_like.train({config}); assert 'torch._dynamo' not in sys.modules"
    assert "Finished" in run(sys.executable, "-c", code).stderr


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


def test_weights_that_are_moved_during_a_run_are_an_error():
    with pytest.raises(PipelineError, match="share_memory"):
        train(short("ppo"), lambda steps, policy: steps.append(lambda ctx: policy.model.share_memory()))


def test_a_replaced_parameter_is_an_error():
    def edit(steps, policy):
        steps.append(lambda ctx: setattr(policy.model.actor, "bias", nn.Parameter(torch.zeros(2))))

    with pytest.raises(PipelineError, match="'bias' was replaced"):
        train(short("ppo"), edit)


def test_a_dump_follows_buffers_and_layers_that_are_replaced():
    def names_and_values():
        return [(name, it.tolist()) for name, it in weights.dump()["buffers"].items()]

    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1, affine=False))
    weights, changes = (
        FlatWeights(model),
        [
            lambda: None,
            lambda: setattr(model[1], "running_mean", torch.full((1,), 3.0)),
            lambda: model[0].register_buffer("shared", model[1].running_var),
            lambda: setattr(model, "1", torch.nn.BatchNorm1d(2, affine=False)),
        ],
    )
    for change in changes:
        change()
        assert names_and_values() == [(name, it.tolist()) for name, it in model.named_buffers()]
