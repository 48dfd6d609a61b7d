"""How a space is declared does not decide whether it learns."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ding_like
from ding_like.config import compile_config
from ding_like.framework import Role, tag
from ding_like.model.scaler import Scaler
from tests.pipelines import build_policy, resume, train, weights_of
from tests.quizzes import quiz
from tests.support import read_metrics, short

ON_POLICY = {"max_env_step": 1536, "learn": {"learning_rate": 3e-3}}
FROM_REPLAY = {"max_env_step": 640, "learn": {"updates": 32, "learning_rate": 3e-3, "discount": 0.1}}


def score(algo, env, **changes):
    budget = FROM_REPLAY if algo in ("dqn", "sac", "td3") else ON_POLICY
    config = short(algo, env=env, eval={"every": None, "episodes": 10}, **budget, **changes)
    return ding_like.train(config)["eval_return"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "a2c", "impala", "dqn", "sac", "td3"])
def test_every_algorithm_learns_from_large_counts(algo):
    env = quiz("Guess", unit=4000, offset=3000, dtype="int64", continuous=algo in ("sac", "td3"))
    assert score(algo, env) == 5


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala"])
@pytest.mark.parametrize("units", [{"unit": 1e-7}, {"offset": 1e5}])
def test_tiny_units_and_far_offsets_learn_too(algo, units):
    assert score(algo, quiz("Guess", **units)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 3, 3), (27,)])
def test_the_declared_bounds_change_nothing(shape):
    configs = [short("ppo", env=quiz("Board", high=high, shape=shape), **ON_POLICY) for high in (255, 10)]
    wide, narrow = map(ding_like.train, configs)
    assert wide["weights_sha256"] == narrow["weights_sha256"]
    assert wide["eval_return"] == 5


@settings(max_examples=30)
@given(st.integers(-20, 20), st.integers(-50, 50), st.lists(st.integers(20, 40), min_size=1, max_size=4))
def test_the_result_is_that_of_all_the_data_in_any_unit(power, offset, sizes):
    data = torch.rand(sum(sizes), 3, generator=torch.Generator().manual_seed(0))
    scaler, shown = Scaler((3,), 1.0), (data + offset) * 2.0**power
    for part in shown.split(sizes):
        scaler.fit(part, len(part))
    z = (data - data.mean(0)) / data.std(0, correction=0)
    assert torch.allclose(scaler(shown), z / (1 + z.abs() / 10), atol=2e-3)


def test_rare_values_stay_apart():
    scaler = Scaler((1,), 1.0)
    scaler.fit(torch.tensor([[5.0], [6.0], *[[0.0]] * 1000]), 1)
    five, six = scaler(torch.tensor([[5.0], [6.0]]))
    assert 0.2 < six - five < five < 10


@pytest.mark.parametrize("codes", [[9999], [-1e9, 999], [3.4e38, -3.4e38]])
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("signal", [[0.5, 1.5] * 100, np.linspace(0.5, 1.5, 200).tolist()])
def test_a_code_for_no_reading_drowns_nothing(codes, count, signal):
    scaler, data = Scaler((1,), 1.0), torch.tensor([*signal, *codes * count])[:, None]
    scaler.fit(data, 1)
    scaled = scaler(data)
    assert scaled[199] - scaled[0] > 1.5
    assert 5 < scaled[200:].abs().min() <= scaled.abs().max() <= 10


def test_a_large_count_keeps_its_last_digit():
    scaler, data = Scaler((1,), 1.0), torch.tensor([[1_700_000_000], [1_700_000_001]])
    scaler.fit(data, 1)
    assert scaler(data).flatten().tolist() == pytest.approx([-1 / 1.1, 1 / 1.1])


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = nn.Embedding(8000, 3), set()

    def forward(self, obs):
        self.seen.update(obs.flatten().tolist())
        out = self.table(obs.long()).sum(1)
        return {"logits": out[:, :2], "value": out[:, 2]}


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_module_of_ones_own_gets_raw_inputs(dtype):
    model = Embedding()
    train(short("ppo", env=quiz("Guess", unit=4000, offset=3000, dtype=dtype)), model=lambda: model)
    assert model.seen - {0} == {3000, 7000}


def test_the_model_takes_raw_observations_wherever_its_weights_go():
    config = short("ppo", env=quiz("Guess", unit=4000, offset=3000), **ON_POLICY)
    model = build_policy(config).model
    model.load_state_dict({name: torch.from_numpy(it) for name, it in weights_of(train(config)).items()})
    assert model(torch.tensor([[3000.0, 3000], [7000, 3000]]))["logits"].argmax(1).tolist() == [0, 1]


def test_a_trainer_of_ones_own_starts_the_statistics_with_observe():
    def own_trainer(steps, policy):
        @tag(Role.LEARNER, reads=["trajectories"], writes=["weights", "train_iter"])
        def trainer(ctx):
            outputs.append(copy.deepcopy(policy.model.encoder.parts[0])(torch.tensor([[3000.0, 3000]])))
            policy.learn_mode.observe(ctx.trajectories)
            ctx.weights = policy.learn_mode.snapshot()

        steps[1:3] = [trainer]

    outputs = []
    train(short("ppo", env=quiz("Guess", unit=4000, offset=3000)), own_trainer)
    assert outputs[0].tolist() == [[3000, 3000]]
    assert outputs[-1][0].tolist() == pytest.approx([-0.9, 0], abs=0.1)


def test_the_loss_sees_what_the_actors_saw():
    config = short("ppo", run_dir="run", env=quiz("Guess", unit=50), learn={"learning_rate": 1e-12}, log={"every": 1})

    def give_it_an_opinion(steps, policy):
        nudge = tag(Role.LEARNER)(lambda ctx: ctx.total_step == 1 and policy.model.actor.weight.data[0].fill_(0.3))
        publish = tag(Role.LEARNER, writes=["weights"])(
            lambda ctx: setattr(ctx, "weights", policy.learn_mode.snapshot())
        )
        steps[3:3] = [nudge, publish]

    train(config, give_it_an_opinion)
    resume(config | {"max_env_step": 1024}, give_it_an_opinion)
    divergences = [row["learn/approx_kl"] for row in read_metrics("run", "learn/approx_kl")]
    assert divergences == pytest.approx([0] * 8, abs=2e-7)


def test_presets_and_false_leave_the_inputs_as_they_are():
    def has_scalers(**env):
        return bool(build_policy({"algo": "ppo", "env": env}).learn_mode.scalers)

    assert compile_config({"algo": "ppo"}).env.normalize == "auto"
    assert has_scalers(**quiz("Guess"))
    assert not has_scalers(**quiz("Guess"), normalize=False)
    assert not has_scalers(id="CartPole-v1")
