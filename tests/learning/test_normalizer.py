from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from ding_like.config import compile_config
from ding_like.envs.spaces import Spaces
from ding_like.learning.normalizer import Moments, Normalizer
from ding_like.run import read_checkpoint
from ding_like.values.tree import map_leaves
from tests.envs.specimens import Sampling
from tests.nets import NormedNet
from tests.pipelines import train, weights_of, whole_batch
from tests.support import short
from tests.toys import Counting


def normalizer(space, **env):
    return Normalizer(
        compile_config({"algo": "ppo", "env": env, "learn": {"discount": 0.5}}), Spaces(space, Discrete(2))
    )


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any))
def test_moments_in_parts_are_those_of_the_whole(sizes):
    rows = np.random.default_rng(0).normal(1e4, 0.5, (sum(sizes), 2)).astype(np.float32)
    moments = Moments((2,), np.asarray)
    for part in np.split(rows, np.cumsum(sizes)):
        moments.add(part)
    np.testing.assert_allclose(moments.statistics["mean"], rows.mean(0, np.float64))
    np.testing.assert_allclose(moments.statistics["variance"], rows.var(0, np.float64), rtol=1e-6)


def test_by_hand():
    own = normalizer(Dict(x=Box(10, 20, (1,)), n=Discrete(99)), normalize=True, clip_reward=4)
    for x, reward, ends, valid in [
        (10, 4, False, True),
        (14, 9, True, True),
        (99, 0, True, False),
        (18, 2, False, True),
    ]:
        step = {"obs": {"x": [x], "n": 0}, "reward": reward, "terminated": False, "truncated": ends, "valid": valid}
        own.update(map_leaves(lambda value: np.array([[value]]), step))
    seen = own.observation({"x": np.float32([[14], [18], [1e6]]), "n": np.array([7, 8, 9])})
    assert seen["x"].ravel().tolist() == pytest.approx([0, 4 / np.std([10, 14, 18]), 10])
    assert seen["n"].tolist() == [7, 8, 9]
    assert own.reward(np.float32([1, 9])).tolist() == pytest.approx([1, 4] / np.std([4, 4 + 0.5 * 4, 2]))


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_statistics_count_each_rollout_once_and_the_trajectories_stay_raw(algo):
    lowest = []

    def edit(steps, policy):
        steps.append(lambda ctx: lowest.append(ctx.trajectories.obs.min().item()))

    make = partial(Sampling, Box(10, 20, (4,)), Discrete(2))
    summary = train(short(algo, env={"normalize": True}), edit, env_fn=make)
    best, latest = (read_checkpoint(f"{summary['run_dir']}/ckpt/{name}.safetensors") for name in ("best", "latest"))
    assert min(lowest) >= 10
    for state in (best, latest):
        assert state["normalizer"]["obs"]["0"]["count"] == state["normalizer"]["return"]["count"] == state["env_step"]
    assert latest["normalizer"]["obs"]["0"]["mean"] == pytest.approx([15] * 4, abs=0.5)


def test_the_evaluator_acts_as_the_learner_would_and_leaves_the_statistics_alone():
    policies, make = [], partial(Sampling, Box(10, 20, (4,)), Discrete(2))
    train(short("ppo", env={"normalize": "obs"}), lambda steps, policy: policies.append(policy), NormedNet, make)
    (policy,), obs = policies, np.random.default_rng(0).uniform(10, 20, (5, 4)).astype(np.float32)
    statistics = policy.learn_mode.normalizer.dump()
    mean, variance = (statistics["obs"]["0"][name] for name in ("mean", "variance"))
    expected = policy.model.eval()(torch.from_numpy((obs - mean) / variance**0.5).float())["logits"].detach()
    acted = policy.eval_mode.forward({"obs": obs}, whole_batch())["logits"]
    np.testing.assert_allclose(acted, expected, atol=1e-5)
    assert (statistics["obs"]["0"]["count"], "return" in statistics) == (640, False)


def test_clipped_rewards_are_learned_from_and_true_ones_logged():
    returns = []

    def edit(steps, policy):
        steps.append(lambda ctx: returns.append(ctx.train_data.ret))

    summary = train(short("ppo", env={"clip_reward": 0.25}, learn={"discount": 0}), edit, env_fn=Counting)
    assert (summary["eval_return"], torch.cat(returns).tolist()) == (3, pytest.approx([0.25] * 640, abs=1e-5))


def test_a_captured_update_follows_the_statistics():
    configs = [short("dqn", env={"normalize": True}, learn={"compile": mode}) for mode in (True, False)]
    first, second, plain = (weights_of(train(config)) for config in [*configs, short("dqn")])
    torch.testing.assert_close(first, second)
    assert max(abs(first[name] - plain[name]).max() for name in first) > 1e-3
