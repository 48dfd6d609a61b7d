import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from ding_like.capture import library
from ding_like.config import compile_config
from ding_like.envs.spaces import Spaces
from ding_like.errors import PipelineError
from ding_like.learning.shards import shards_for
from ding_like.policy import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from tests.nets import NormedNet
from tests.pipelines import build_policy, whole_batch
from tests.support import short


@pytest.mark.parametrize(
    "observation",
    [Box(-1, 1, (17,)), Box(0, 255, (3, 2), np.uint8), Discrete(5, start=2), MultiDiscrete([[2, 3], [4, 2]])],
)
@pytest.mark.parametrize(
    ("kind", "action", "model"),
    [
        (PPOPolicy, Discrete(11), {}),
        (PPOPolicy, Box(-1, 1, (9,)), {"shared": True, "hidden": [150, 7]}),
        (PPOPolicy, MultiDiscrete([9, 2, 4] * 4), {}),
        (DQNPolicy, Discrete(11), {"hidden": [256, 256], "activation": "relu"}),
        (DQNPolicy, Discrete(2), {"hidden": [], "dueling": False}),
        (PPOPolicy, Discrete(3), {"shared": True, "actor_hidden": [9, 5], "critic_hidden": [4]}),
        (DQNPolicy, Discrete(3), {"hidden": [8], "actor_hidden": [9], "critic_hidden": [4, 4]}),
        (SACPolicy, Box(-1, 1, (5,)), {"hidden": [40], "actor_hidden": [33]}),
        (TD3Policy, Box(-1, 1, (1,)), {"hidden": [], "shared": True}),
    ],
)
@pytest.mark.parametrize("build", [*library.usable_builds(), "absent"])
def test_an_actor_matches_torch_whichever_envs_share_its_node(kind, action, model, observation, build, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: library.Library(build))
    policy = kind(compile_config({"algo": kind.name, "model": model}), Spaces(observation, action))
    policy.learn_mode.weights.flat.normal_(0, 0.1)
    actor = policy.collect_mode
    actor.load(policy.learn_mode.snapshot())
    assert actor.why_eager is None
    observation.seed(0)
    obs = np.array([observation.sample() for _ in range(37)])
    noise = policy.noise(np.random.default_rng(0), len(obs))

    def act(rows):
        out = actor.forward({"obs": obs[rows]}, shards_for(range(37)[rows], [range(37)], 0, 0))
        return {**out, **policy.explore(out, noise[rows], eps=0.5, at_random=False)}

    whole, in_torch = act(slice(None)), policy.model(torch.from_numpy(obs))
    for name in whole.keys() & in_torch.keys():
        np.testing.assert_allclose(whole[name], in_torch[name].detach(), atol=1e-5)
    for rows in (slice(0, 1), slice(3, 6), slice(17, 37)):
        for name, values in act(rows).items():
            np.testing.assert_array_equal(values, whole[name][rows])


def test_an_actor_serves_many_threads_and_survives_pickling():
    actor = build_policy(short("ppo", model={"hidden": [256, 256]})).eval_mode
    batches = np.random.default_rng(0).random((200, 64, 4), np.float32)

    def logits(obs, actor=actor):
        return actor.forward({"obs": obs}, whole_batch())["logits"]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(logits, batches)), list(map(logits, batches)))
    np.testing.assert_array_equal(logits(batches[0], pickle.loads(cloudpickle.dumps(actor))), logits(batches[0]))


def test_a_copy_of_an_actor_takes_snapshots_by_itself():
    policy, inputs = build_policy(short("ppo")), {"obs": np.ones((2, 4), np.float32)}
    other, before = copy.deepcopy(policy.eval_mode), policy.eval_mode.forward(inputs, whole_batch())["logits"]
    policy.learn_mode.weights.flat.add_(0.1)
    other.load(policy.learn_mode.snapshot())
    torch.testing.assert_close(other.model.state_dict(), policy.model.state_dict())
    np.testing.assert_array_equal(policy.eval_mode.forward(inputs, whole_batch())["logits"], before)


def test_actors_change_only_by_snapshots_which_carry_buffers():
    policy, obs = build_policy(short("ppo"), model=NormedNet()), np.ones((2, 4), np.float32)
    before = policy.eval_mode.forward({"obs": obs}, whole_batch())["logits"]
    policy.learn_mode.weights.flat.add_(0.1)
    policy.model(torch.randn(8, 4) + 5)
    np.testing.assert_array_equal(policy.eval_mode.forward({"obs": obs}, whole_batch())["logits"], before)
    policy.eval_mode.load(policy.learn_mode.snapshot())
    expected = policy.model.eval()(torch.from_numpy(obs))["logits"].detach()
    np.testing.assert_allclose(policy.eval_mode.forward({"obs": obs}, whole_batch())["logits"], expected, rtol=1e-6)


def test_weights_that_are_never_published_are_an_error():
    with pytest.raises(PipelineError, match=r"learn_mode\.snapshot"):
        build_policy(short("ppo")).collect_mode.load(None)
