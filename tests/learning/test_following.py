"""The update follows the program, captured or not, and scores actions as the actors drew them."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

from ding_like.errors import PipelineError
from ding_like.framework import Role, tag
from ding_like.learning.modes import layers_with_statistics
from ding_like.learning.precision import RecurrentInFloat32
from ding_like.model.encoders import OneHot
from ding_like.model.scaler import Scaler
from ding_like.policy import PPOPolicy
from tests.pipelines import resume, train, weights_of
from tests.quizzes import quiz
from tests.support import read_metrics, short

LONG_ENOUGH_TO_CAPTURE = {"max_env_step": 1280, "env": quiz("Guess"), "log": {"every": 1}}


def run(changes, algo="ppo", compile="auto", go=train, **config):
    """`changes` has a function of the policy for some iterations. Gives the summary, and the weights before each."""
    before = []

    def edit(steps, policy):
        @tag(Role.LEARNER)
        def change(ctx):
            before.append({name: it.clone() for name, it in policy.model.state_dict().items()})
            changes.get(ctx.total_step, lambda policy: None)(policy)

        steps.insert(0, change)

    settings = LONG_ENOUGH_TO_CAPTURE | ({"env": quiz("Guess", continuous=True)} if algo == "sac" else {})
    return go(short(algo, **settings | config, learn={"compile": compile}), edit), before


def moved(part, then, now):
    return any(not np.array_equal(then[name], now[name]) for name in then if name.startswith(part))


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize(("algo", "part", "other"), [("ppo", "encoder", "actor"), ("sac", "critic.heads", "actor")])
def test_a_part_stops_when_it_is_frozen_and_goes_on_when_it_is_thawed(algo, part, other, compile):
    def switch(flag):
        return lambda policy: policy.model.get_submodule(part).requires_grad_(flag)

    _, weights = run({4: switch(False), 7: switch(True)}, algo, compile)
    assert [moved(part, weights[at], weights[at + 1]) for at in range(3, 9)] == [True, False, False, False, True, True]
    assert moved(other, weights[5], weights[6])


def test_freezing_keeps_the_optimiser_state_of_the_rest():
    """The critic shares nothing with the actor, and the gradient is not clipped."""
    config = {"max_env_step": 512, "learn": {"max_grad_norm": None}}

    def critic_after(edit):
        return weights_of(train(short("ppo", **config), edit))["critic.weight"]

    def freeze(steps, policy):
        steps.insert(0, tag(Role.LEARNER)(lambda ctx: policy.model.encoder.requires_grad_(ctx.total_step < 3)))

    assert np.array_equal(critic_after(freeze), critic_after(None))


def test_a_resume_keeps_a_part_frozen():
    first, _ = run({2: lambda policy: policy.model.encoder.requires_grad_(False)}, run_dir="run")
    then = weights_of(first)
    now = weights_of(run({}, go=resume, run_dir="run", max_env_step=1536)[0])
    assert (moved("encoder", then, now), moved("actor", then, now)) == (False, True)


def test_a_part_that_is_frozen_after_the_policy_was_built_reaches_the_actors_in_its_place():
    def freeze(steps, policy):
        policy.model.encoder.requires_grad_(False)

    config = short("ppo", learn={"learning_rate": 1e-12}, log={"every": 1}, model={"log_std": -1})
    summary = train(config | {"env": {"id": "Pendulum-v1"}}, freeze)
    assert max(row["learn/approx_kl"] for row in read_metrics(summary["run_dir"], "learn/approx_kl")) < 1e-6


def test_a_replaced_layer_is_refused():
    with pytest.raises(PipelineError, match="a layer of the model was replaced"):
        run({3: lambda policy: setattr(policy.model, "critic", nn.Linear(32, 1))})


WEIGHT = [0.0]


def with_term(loss):
    @functools.wraps(loss)
    def wrapped(*args):
        total, measured = loss(*args)
        term = WEIGHT[0] * measured["entropy"]
        return total + term, {**measured, "term": term}

    return wrapped


def scaled(forward):
    return lambda x: forward(x) * (1 + WEIGHT[0])


@pytest.mark.parametrize("when", [0, 3])
@pytest.mark.parametrize("how", ["the policy's loss", "its class's", "a layer's forward"])
@pytest.mark.slow
def test_wrapped_code_that_reads_a_global_gives_the_eager_result(how, when, monkeypatch):
    def result(compile, weight):
        with monkeypatch.context() as patch:
            wrap = {
                "the policy's loss": lambda policy: setattr(policy, "loss", with_term(policy.loss)),
                "its class's": lambda policy: patch.setattr(PPOPolicy, "loss", with_term(PPOPolicy.loss)),
                "a layer's forward": lambda it: setattr(it.model.critic, "forward", scaled(it.model.critic.forward)),
            }
            WEIGHT[0] = 0.0
            summary, _ = run({when: wrap[how], 6: lambda _: WEIGHT.__setitem__(0, weight)}, compile=compile)
        return np.concatenate([it.ravel() for it in weights_of(summary).values()])

    eager = result(False, 5.0)
    assert np.allclose(result("auto", 5.0), eager, atol=1e-5)
    assert not np.allclose(result(False, 0.0), eager, atol=1e-4)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 16, num_layers=2, dropout=0.5)

    def forward(self, x):
        return self.gru(x[None])[0][0]


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), layer, nn.Linear(16, 3))

    def forward(self, obs):
        out = self.body(obs) * 10
        return {"logits": out[:, :2], "value": out[:, 2]}


LAYERS = {"dropout": lambda: nn.Dropout(0.5), "batch norm": lambda: nn.BatchNorm1d(16), "own": Noisy, "rnn": Stacked}


def kl_with(layer, **learn):
    config = short("ppo", learn={"learning_rate": 1e-12, **learn}, log={"every": 1})
    summary = train(config, model=lambda: Net(LAYERS[layer]()))
    return max(abs(row["learn/approx_kl"]) for row in read_metrics(summary["run_dir"], "learn/approx_kl")), summary


@pytest.mark.parametrize("layer", LAYERS)
def test_an_unchanged_policy_has_no_divergence_from_the_one_that_acted(layer):
    assert kl_with(layer)[0] < 1e-6
    assert kl_with(layer, train_mode=True)[0] > 1e-4


@pytest.mark.parametrize("compile", [True, False])
def test_batch_norm_still_learns_its_statistics(compile):
    kl, summary = kl_with("batch norm", compile=compile)
    assert kl < 1e-6
    assert weights_of(summary)["body.1.running_var"].max() < 0.5


def test_input_layers_with_buffers_ask_for_no_pass_of_their_own():
    model = nn.Sequential(Scaler((3,), 1.0), OneHot(Discrete(3)), norm := nn.BatchNorm1d(3))
    assert layers_with_statistics(model) == [model, norm]
    assert layers_with_statistics(model[:2]) == []


def test_a_recurrent_layer_can_be_kept_out_of_autocast():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    with torch.autocast("cpu", torch.bfloat16), RecurrentInFloat32(torch.device("cpu")):
        kept, after = lstm(x.bfloat16().float())[0], nn.Linear(3, 1)(x)
    assert kept.equal(lstm(x.bfloat16().float())[0])
    assert after.dtype is torch.bfloat16
