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
from ding_like.envs import make_envs
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError, PipelineError
from ding_like.framework import Seat
from ding_like.learning import collector_envs
from ding_like.learning.acting_pass import ActingPass
from ding_like.learning.shards import shards_for
from ding_like.policy import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from tests.nets import NormedNet
from tests.pipelines import build_policy, train, whole_batch
from tests.support import short


@pytest.mark.slow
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


def test_batches_of_many_sizes_are_not_recorded_again_and_again(monkeypatch):
    actor, recorded, record = build_policy(short("ppo", learn={"compile": True})).eval_mode, [], ActingPass._record
    monkeypatch.setattr(ActingPass, "_record", lambda *args: recorded.append(args) or record(*args))
    for size in [*range(1, 20)] * 2:
        assert len(actor.forward({"obs": np.zeros((size, 4), np.float32)}, whole_batch())["logits"]) == size
    assert len(recorded) == 16


def test_a_collector_of_ones_own_acts_in_one_pass_with_the_same_bits_on_any_seat(monkeypatch):
    config, passes, call = short("ppo", env={"num": 6}, learn={"compile": True}), [], ActingPass.__call__
    obs = np.random.default_rng(0).random((6, 4), np.float32)

    def values(seat):
        actor = build_policy(config).collect_mode
        own = collector_envs(actor, make_envs(actor.policy.cfg)[0], seat)
        with monkeypatch.context() as patch:
            patch.setattr(ActingPass, "__call__", lambda *args: passes.append(seat) or call(*args))
            return actor.forward({"obs": obs[own]})["value"].tolist()

    assert values(Seat()) == values(Seat(0, 2)) + values(Seat(1, 2))
    assert len(passes) == 3


@pytest.mark.gpu
def test_a_collector_acts_on_a_gpu_as_on_the_cpu():
    def first_logp(device):
        seen = []

        def note(steps, policy):
            steps.append(
                lambda ctx: seen.append((ctx.trajectories.logp[0], next(policy.collect_mode.model.parameters())))
            )

        train(short("ppo", max_env_step=256, collect={"device": device}, model={"rnn": "gru"}), note)
        assert seen[0][1].device.type == device
        return seen[0][0]

    torch.testing.assert_close(first_logp("cuda"), first_logp("cpu"))


def test_a_collectors_gpu_must_be_there():
    with pytest.raises(ConfigError, match=r"collect\.device is 'cuda', but .* Set it to cpu"):
        train(short("ppo", collect={"device": "cuda"}))


def test_an_actor_serves_many_threads_and_survives_pickling():
    actor = build_policy(short("ppo", model={"hidden": [256, 256]}, learn={"compile": True})).eval_mode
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
