"""Every kind of observation and action, and masks."""

import itertools
import re
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal

import ding_like
from ding_like.config import compile_config
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError
from ding_like.framework import Parallel
from ding_like.learning.distributions import distribution_for
from ding_like.model.encoders import Flat, Image, OneHot, Rows
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint
from ding_like.values.tree import map_leaves
from tests.envs.driving import specimen
from tests.envs.specimens import IMAGE_AND_TUPLE, ODD_KEYS, Masked, Sampling
from tests.pipelines import build_policy, train
from tests.support import read_metrics, short

VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = {
    "odd keys": ODD_KEYS,
    "image and tuple": IMAGE_AND_TUPLE,
    "2-D MultiDiscrete": MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
    "channels first": Box(0, 255, (3, 16, 16), np.uint8),
    "scalar": Box(0, 1, ()),
}
ACTIONS = [
    Discrete(3, start=-1),
    Box(-1, 1, (1,)),
    Box(-1, 1, ()),
    Box(0, 1, (2, 2), np.float64),
    Box(np.float32([2, 0]), np.float32([2, 1])),
    Box(-3, 3, (2,), np.int64),
    MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 0], [0, -2]]),
    MultiDiscrete([3, 3]),
    MultiBinary((2, 3)),
]


def brief(algo, **changes):
    return short(algo, max_env_step=192, **{"env": {"max_retry": 0}, **changes})


def one_update_a_rollout(**changes):
    return brief("ppo", learn={"epochs": 1, "batch_size": 128}, log={"every": 1}, **changes)


def divergences(summary):
    return [row["learn/approx_kl"] for row in read_metrics(summary["run_dir"], "learn/approx_kl")]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_observation_trains(name):
    make = partial(Sampling, OBSERVATIONS[name], Discrete(2))
    env = {"normalize": True, "max_retry": 0}
    assert divergences(train(one_update_a_rollout(env=env), env_fn=make)) == pytest.approx([0, 0], abs=1e-6)
    assert train(brief("dqn", env=env), env_fn=make)["train_iter"] == 6
    make = partial(Sampling, OBSERVATIONS[name], VECTOR)
    assert train(brief("sac", env=env, replay={"nstep": 2}), env_fn=make)["train_iter"] == 6


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_ppo_acts_legally_and_scores_its_actions_as_it_drew_them(space):
    summary = train(one_update_a_rollout(), env_fn=partial(Sampling, VECTOR, space))
    assert divergences(summary) == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["a2c", "impala", "sac", "td3"])
@pytest.mark.parametrize("space", [*ACTIONS, Box(0, np.inf, (2,)), Box(-3e38, 3e38, (1,))], ids=str)
def test_an_algorithm_acts_legally_or_refuses_the_space_by_name(algo, space, tmp_path):
    config, make = brief(algo, eval={"every": None}), partial(Sampling, VECTOR, space)
    is_bounded = isinstance(space, Box) and space.high.max() < 10
    if algo in ("a2c", "impala") or is_bounded or (algo == "sac" and isinstance(space, Discrete)):
        assert train(config, env_fn=make)["train_iter"] >= 3
    else:
        with pytest.raises(ConfigError, match=f"{algo.upper()} .*needs .*, but the env has {re.escape(str(space))}"):
            train(config, env_fn=make)
        assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("space", [MultiDiscrete([2, 4]), MultiBinary(3)], ids=str)
def test_ppo_finds_the_best_of_several_components(space):
    config = short("ppo", max_env_step=5000, learn={"learning_rate": {"start": 3e-3, "end": 0}}, eval={"every": None})
    best = 5 * (4 if isinstance(space, MultiDiscrete) else 3)
    assert train(config, env_fn=partial(Sampling, VECTOR, space))["eval_return"] == best


def test_distributions_match_torchs():
    torch.manual_seed(0)
    a, b, c = torch.randn(3, 7, 5)
    a[0, 4], actions = -torch.inf, torch.randint(2, (7, 5))

    def check(space, out, action, parts):
        logp, entropy = (sum(values) for values in zip(*((d.log_prob(x), d.entropy()) for d, x in parts), strict=True))
        expected = logp.reshape(7, -1).sum(-1), entropy.sum() / 7
        torch.testing.assert_close(distribution_for(Spaces(VECTOR, space)).score(out, action), expected)

    check(Discrete(5), {"logits": a}, actions[:, 0], [(Categorical(logits=a), actions[:, 0])])
    parts = [(Categorical(logits=a[:, :2]), actions[:, 0]), (Categorical(logits=a[:, 2:]), actions[:, 1])]
    check(MultiDiscrete([2, 3]), {"logits": a}, actions[:, :2], parts)
    check(MultiBinary(5), {"logits": b}, actions, [(Bernoulli(logits=b), actions.float())])
    for log_std in (c, c[0]):
        check(Box(-1, 1, (5,)), {"mean": b, "log_std": log_std}, b + c, [(Normal(b, log_std.exp()), b + c)])


class Recording(nn.Module):
    """Insists on the structure and dtypes of `space`."""

    def __init__(self, space):
        super().__init__()
        self.head = nn.Parameter(torch.zeros(3))
        sample = map_leaves(np.asarray, space.sample())
        self.expected = map_leaves(lambda leaf: (leaf.shape, leaf.dtype.name.replace("float64", "float32")), sample)

    def forward(self, obs):
        rows = set()
        given = map_leaves(lambda leaf: rows.add(len(leaf)) or (tuple(leaf.shape[1:]), leaf.numpy().dtype.name), obs)
        assert given == self.expected
        out = self.head.expand(rows.pop(), 3)
        return {"logits": out[:, :2], "q": out[:, :2], "value": out[:, 2]}


@pytest.mark.slow
def test_structure_and_dtypes_survive_wire_replay_and_checkpoint():
    def main():
        space = Tuple((ODD_KEYS, IMAGE_AND_TUPLE))
        runs = [
            train(brief(algo), None, partial(Recording, space), partial(Sampling, space, Discrete(2)))
            for algo in ("ppo", "dqn")
        ]
        return [*runs, train(brief("dqn", env={"id": "Blackjack-v1"}))]

    ppo, dqn, blackjack = Parallel.runner(4)(main)[0]
    assert (ppo["train_iter"], dqn["train_iter"]) == (12, 6)
    assert blackjack["weights_sha256"] == train(brief("dqn", env={"id": "Blackjack-v1"}))["weights_sha256"]
    odd, mixed = read_checkpoint(dqn["run_dir"] + "/ckpt/best.safetensors")["spaces"]["observation"]["spaces"]
    assert odd["spaces"]["_detach"]["spaces"][7] == {"kind": "Discrete", "n": 2, "start": 0}
    assert mixed["spaces"]["image"]["high"].dtype == np.uint8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "encoder", "part"),
    [
        (Box(0, 255, (7, 7, 3), np.uint8), "auto", Image),
        (Box(0, 255, (84, 84), np.uint8), "auto", Image),
        (Box(0, 255, (2, 40, 48, 3), np.uint8), "auto", Image),
        (Box(0, 1, (8, 8, 20), bool), "auto", Image),
        (Box(0, 1, (40, 11)), "auto", Flat),
        (Box(0, 1, (40, 11)), "lstm", Rows),
        (Box(0, 1, (40, 11)), "cnn", Image),
        (Box(0, 255, (3, 16, 16), np.uint8), "mlp", Flat),
    ],
    ids=str,
)
def test_each_leaf_gets_its_own_encoder(space, encoder, part):
    spaces = Spaces(Tuple((space, Discrete(3), VECTOR)), Discrete(2))
    model = PPOPolicy(compile_config({"algo": "ppo", "model": {"encoder": encoder, "shared": False}}), spaces).model
    for own in (model.encoder, model.critic_encoder):
        assert list(map(type, own.parts)) == [part, OneHot, Flat]
    assert model.encoder.parts[0] is not model.critic_encoder.parts[0]


def test_an_image_is_the_same_to_the_cnn_with_its_channels_first_or_last():
    image = torch.randint(256, (2, 3, 9, 12), dtype=torch.uint8)
    first, last = (
        Image(Box(0, 255, (3, 9, 12), np.uint8), 1.0, True),
        Image(Box(0, 255, (9, 12, 3), np.uint8), 1.0, True),
    )
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(image), last(image.permute(0, 2, 3, 1)))


@pytest.mark.parametrize(
    ("algo", "observation", "action", "model", "message"),
    [
        ("ppo", Dict(name=Text(5)), Discrete(2), {}, r"observation\['name'\], Text.* is not supported"),
        ("ppo", Dict([(1, VECTOR), ("1", VECTOR)]), Discrete(2), {}, "are the same as text"),
        ("ppo", Dict(), Discrete(2), {}, "holds nothing"),
        ("ppo", VECTOR, Tuple(()), {}, r"action space Tuple.* holds nothing"),
        ("dqn", VECTOR, MultiDiscrete([2, 2]), {}, "DQN needs Discrete actions, .* the env has MultiDiscrete"),
        ("dqn", VECTOR, Discrete(2), {"rnn": "lstm", "module": "tests.nets:NormedNet"}, "model is not recurrent"),
        ("ppo", VECTOR, Discrete(2), {"encoder": "lstm"}, r"needs a Box of shape \(time, features\).*model\.rnn"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algo, observation, action, model, message):
    with pytest.raises(ConfigError, match=message):
        train(brief(algo, model=model), env_fn=partial(Sampling, observation, action))


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_mask_gives_the_same_weights_from_each_source(algo):
    envs = [{**specimen("Masked", source=source), "max_retry": 0} for source in ("obs", "info", "method")]
    assert len({ding_like.train(brief(algo, env=env))["weights_sha256"] for env in envs}) == 1


@pytest.mark.parametrize(("action", "rnn"), [*itertools.product(["discrete", "multi", "binary"], [None, "gru"])])
def test_ppo_acts_and_learns_under_the_mask(action, rnn):
    env = {**specimen("Masked", action=action), "max_retry": 0}
    summary = train(one_update_a_rollout(env=env, model={"rnn": rnn}))
    assert divergences(summary) == pytest.approx([0, 0], abs=1e-6)


class Tempted(nn.Module):
    """Rates the action that is never legal at a million."""

    def __init__(self):
        super().__init__()
        self.rest = nn.Parameter(torch.ones(4))

    def forward(self, obs):
        rating = torch.cat([torch.tensor([1e6]), self.rest]).expand(len(obs["x"]), 5)
        return {"q": rating, "logits": rating, "value": rating[:, 1]}


@pytest.mark.parametrize(
    ("algo", "learn"), [("dqn", {"double_q": True}), ("dqn", {"double_q": False}), ("ppo", {"epochs": 1})]
)
def test_an_illegal_action_is_never_chosen_or_bootstrapped_from(algo, learn):
    config = brief(algo, learn=learn, log={"every": 1}, collect={"eps": {"start": 0.5, "end": 0.5}})
    summary = train(config, model=Tempted, env_fn=partial(Masked, truncates=True))
    assert max(row["learn/loss"] for row in read_metrics(summary["run_dir"], "learn/loss")) < 10


def test_dqn_explores_the_legal_actions_evenly():
    policy = build_policy(short("dqn", env=specimen("Masked")))
    q = np.tile(np.float32([-np.inf, 1, -np.inf, 2, 3]), (3000, 1))
    chosen = policy.explore({"q": q}, policy.noise(np.random.default_rng(0), 3000), eps=1)["action"]
    assert np.bincount(chosen).tolist() == pytest.approx([0, 1000, 0, 1000, 1000], rel=0.1)
