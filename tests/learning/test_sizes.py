"""Impossible sizes are refused before they take memory, and memory does not grow with the number of steps."""

import tracemalloc

import numpy as np
import pytest
import torch

import ding_like
from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.data.batches import epochs
from ding_like.data.replay.sampler import Sampler
from ding_like.errors import ConfigError
from ding_like.learning import learner
from ding_like.system import memory
from tests.support import short

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("algo", "section", "key", "value"),
    [
        ("ppo", "env", "num", 10**9),
        ("ppo", "collect", "n_sample", 10**12),
        ("ppo", "model", "hidden", [10**6, 10**6]),
        ("dqn", "model", "critic_hidden", [10**5] * 3),
        ("ppo", "eval", "episodes", 10**12),
        ("dqn", "replay", "size", 10**9),
        ("sac", "learn", "batch_size", 10**9),
    ],
)
def test_the_refusal_has_the_key_the_need_and_what_there_is(algo, section, key, value, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 8e9)
    with pytest.raises(ConfigError, match=rf"{section}\.{key} .* needs at least [\d,.]+ GB .* there are 8\.0 GB"):
        ding_like.train(short(algo, **{section: {key: value}}))


@pytest.mark.parametrize(("key", "value", "limit"), [("epochs", 1e9, 100_000), ("updates", 1e7, 1_000_000)])
def test_an_iteration_has_a_stated_limit_of_steps(key, value, limit):
    with pytest.raises(ConfigError, match=rf"learn\.{key} should be less than or equal to {limit}, but is"):
        ding_like.train(short("ppo", learn={key: value}))


def test_a_default_replay_that_a_short_run_never_fills_is_no_obstacle(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2e7)
    assert ding_like.train(short("sac", replay={"size": 10**6}))["status"] == "finished"


def test_minibatches_are_drawn_as_they_are_needed():
    (buffer := ReplayBuffer(8)).push({"reward": torch.ones(2, 2)})
    rng = np.random.default_rng(0)
    tracemalloc.start()
    try:
        next(epochs({"reward": torch.ones(2048)}, 64, 100_000, rng, CPU))
        next(Sampler(compile_config(short("dqn")), buffer).batches(256, 1_000_000, rng, CPU))
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("algo", ["ppo", "td3"])
def test_joining_the_results_in_rounds_changes_nothing(algo, monkeypatch):
    def result():
        summary = ding_like.train(short(algo, learn={"epochs" if algo == "ppo" else "updates": 7}, log={"every": 1}))
        return summary["weights_sha256"], summary["train_iter"]

    whole = result()
    monkeypatch.setattr(learner, "_RESULTS_APART", 4)
    assert result() == whole


def test_more_env_workers_than_fit_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 8e9)
    with pytest.raises(ConfigError, match=r"env\.per_worker 1, with 1,000 workers, needs at least"):
        ding_like.train(short("ppo", env={"num": 1000, "per_worker": 1}))
