"""`learn.device`. The GPUs here are stand-ins: nothing is ever placed on one."""

import logging
import os
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from ding_like.config import compile_config
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError
from ding_like.learning import device
from ding_like.learning.arithmetic import estimate_arithmetic
from ding_like.learning.device import device_for
from ding_like.learning.policy import policy_class
from tests import conftest
from tests.pipelines import train
from tests.support import run, short


def vector(size):
    return Box(-1, 1, (size,))


def policy_for(algo, env_id, observation, action, encoder=None, **sections):
    """With the env's preset, but without the env."""
    cfg = compile_config({"algo": algo, "env": {"id": env_id}, **sections})
    return policy_class(algo)(cfg, Spaces(observation, action), encoder=encoder)


def atari(algo="dqn", side=84, **sections):
    return policy_for(algo, "ALE/Pong-v5", Box(0, 255, (4, side, side), np.uint8), Discrete(6), **sections)


@pytest.fixture
def gpus(monkeypatch, caplog):
    """Two GPUs. It lists what was asked of CUDA, and an operation fails if `failure` is set."""
    state = SimpleNamespace(asked=[], failure=None)

    def multiply(gpu):
        state.asked.append(str(gpu))
        if state.failure:
            warnings.warn("This GPU is not compatible with the current PyTorch installation.", stacklevel=1)
            raise state.failure

    monkeypatch.setattr(torch.cuda, "is_available", lambda: state.asked.append("is_available") or True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device, "_multiply_on", multiply)
    caplog.set_level(logging.INFO, "ding_like")
    return state


def chosen(policy, caplog):
    """The device, and the one line that is logged."""
    caplog.clear()
    found = device_for(policy)
    (line,) = caplog.messages
    assert f"trains on {found}, because" in line
    return str(found), line


@pytest.mark.parametrize(
    ("algo", "env_id", "observation", "action"),
    [
        *[(algo, "CartPole-v1", vector(4), Discrete(2)) for algo in ("ppo", "dqn", "a2c", "impala")],
        ("sac", "Pendulum-v1", vector(3), vector(1)),
        *[(algo, "Humanoid-v4", vector(376), vector(17)) for algo in ("ppo", "sac", "td3")],  # the largest preset
    ],
)
def test_a_stock_mlp_stays_on_the_cpu_and_asks_nothing_of_cuda(algo, env_id, observation, action, gpus, caplog):
    found, line = chosen(policy_for(algo, env_id, observation, action), caplog)
    assert (found, gpus.asked) == ("cpu", [])
    assert "too few for a GPU" in line


@pytest.mark.parametrize(("algo", "side"), [("dqn", 84), ("ppo", 84), ("a2c", 84), ("dqn", 64)])
def test_a_nature_cnn_goes_to_a_gpu_that_has_been_tried(algo, side, gpus, caplog):
    assert chosen(atari(algo, side), caplog)[0] == gpus.asked[-1] == "cuda:0"


@pytest.mark.parametrize(("batch", "rollout", "due"), [(64, 8192, "cpu"), (8192, 8192, "cuda:0"), (8192, 64, "cpu")])
def test_the_minibatch_counts_as_much_as_the_model(batch, rollout, due, gpus, caplog):
    sections = {"model": {"hidden": [256, 256]}, "learn": {"batch_size": batch}, "collect": {"n_sample": rollout}}
    assert chosen(policy_for("ppo", "CartPole-v1", vector(4), Discrete(2), **sections), caplog)[0] == due


class Apply(nn.Module):
    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, obs):
        return self.how(self.layer, obs).flatten(1)[:, :1]


@pytest.mark.parametrize(
    ("layer", "how", "per_row"),
    [
        (nn.Linear(8, 5, bias=False), lambda layer, obs: layer(obs[:, 0]), 40),
        (nn.Linear(8, 5, bias=False), lambda layer, obs: layer(obs), 10 * 40),
        (nn.Linear(8, 5, bias=False), lambda layer, obs: layer(obs[:, 0] + torch.randn(8)) + layer(obs[:, 1]), 2 * 40),
        (nn.Conv1d(10, 4, 3, bias=False), lambda layer, obs: layer(obs), 6 * 120),
        (nn.LSTM(8, 2, bias=False, batch_first=True), lambda layer, obs: layer(obs)[0], 10 * 80),
        (nn.MultiheadAttention(8, 2, bias=False, batch_first=True), lambda layer, x: layer(x, x, x)[0], 10 * 256),
        (nn.Embedding(1000, 8), lambda layer, obs: layer(obs.long()), 0),
    ],
)
def test_a_weight_of_a_users_module_counts_wherever_it_is_applied(layer, how, per_row):
    sections = {"model": {"dueling": False}, "learn": {"batch_size": 7}}
    policy = policy_for("dqn", "CartPole-v1", Box(0, 1, (10, 8)), Discrete(2), Apply(layer, how), **sections)
    generator, head = torch.get_rng_state(), 2 + 2
    assert estimate_arithmetic(policy).multiplications == 7 * (per_row + head)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("text", ["no kernel image is available", "CUDA-capable device(s) is/are busy"])
def test_a_gpu_that_fails_is_passed_over_by_auto_and_an_error_if_named(text, gpus, caplog):
    gpus.failure = RuntimeError(f"CUDA error: {text}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
    found, line = chosen(atari(), caplog)
    assert (found, text in line, "\n" in line) == ("cpu", True, False)
    with pytest.raises(ConfigError, match="'cuda:1', but a trial operation on cuda:1 failed") as refusal:
        device_for(atari(learn={"device": "cuda:1"}))
    assert text in str(refusal.value)


@pytest.mark.parametrize(("name", "due"), [("cuda", "cuda:0"), ("cuda:1", "cuda:1"), ("cpu", "cpu")])
def test_a_named_device_holds_for_any_model_and_is_not_announced(name, due, gpus, caplog):
    policy = policy_for("ppo", "CartPole-v1", vector(4), Discrete(2), learn={"device": name})
    caplog.clear()
    assert (str(device_for(policy)), caplog.messages) == (due, [])


def test_a_gpu_that_torch_lists_and_cannot_use_leaves_a_run_on_the_cpu(monkeypatch, caplog):
    """The trial operation is the real one here."""
    monkeypatch.setattr(device, "_count_gpus", lambda: 1)
    monkeypatch.setattr(device, "WORTH_A_GPU", 0)
    caplog.set_level(logging.INFO, "ding_like")
    auto, cpu = (train(short("ppo", max_env_step=128, learn={"device": name})) for name in ("auto", "cpu"))
    assert caplog.text.count("a trial operation on cuda:0 failed") == 1
    assert (auto["device"], auto["weights_sha256"]) == ("cpu", cpu["weights_sha256"])


def test_an_unmarked_tests_subprocess_sees_no_gpu():
    assert run(sys.executable, "-c", "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))").stdout == "''\n"


@pytest.mark.parametrize(("marks", "visible"), [("gpu", "0,1"), ("", ""), ("not gpu", ""), ("gpu or not gpu", "")])
def test_only_a_session_of_gpu_tests_sees_the_gpus(marks, visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    conftest.pytest_configure(SimpleNamespace(getoption={"markexpr": marks}.get))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.gpu
def test_auto_takes_a_real_gpu_for_a_cnn_alone():
    assert str(device_for(atari())) == "cuda:0"
    assert train(short("ppo"))["device"] == "cpu"
