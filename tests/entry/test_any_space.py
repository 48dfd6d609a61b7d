"""Whatever trains also evaluates, loads and exports."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ding_like
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError
from tests.pipelines import train
from tests.support import short

pytestmark = pytest.mark.slow

FLOATS, INTEGERS = ["float16", "float32", "float64"], [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
SHAPES = st.sampled_from([(), (1,), (2,), (2, 2)])


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from([*FLOATS, *INTEGERS, "bool"])))
    if dtype.kind == "b":
        return Box(0, 1, draw(SHAPES), dtype)
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    ends = [info.min, info.max, 0, 1, 100, *[-np.inf, np.inf] * (dtype.kind == "f")]
    low, high = sorted(draw(st.lists(st.sampled_from(ends), min_size=2, max_size=2)))
    low, high = min(low, 100), max(high, 0)
    shape = draw(SHAPES)
    return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


DISCRETE = st.one_of(
    st.builds(Discrete, st.integers(1, 3), start=st.sampled_from([0, -5, 2**40])),
    st.builds(lambda dtype: MultiDiscrete([[2, 1], [3, 2]], dtype, start=[[0, 9], [1, 0]]), st.sampled_from(INTEGERS)),
    st.builds(MultiBinary, st.sampled_from([1, [2, 2]])),
)
LEAVES = boxes() | DISCRETE


def near_zero(space, rng):
    if isinstance(space, Dict | Tuple):
        parts = space.spaces
        return (
            {key: near_zero(parts[key], rng) for key in parts}
            if isinstance(space, Dict)
            else tuple(near_zero(it, rng) for it in parts)
        )
    if isinstance(space, Box):
        return np.clip(rng.integers(0, 120, space.shape).astype(space.dtype), space.low, space.high)
    return space.sample()


class Anything(gym.Env):
    def __init__(self, observation, action):
        self.observation_space, self.action_space = observation, action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return near_zero(self.observation_space, self.np_random), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return near_zero(self.observation_space, self.np_random), 1.0, True, False, {}


def widest(dtype):
    info = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    return Box(np.full(2, info.min, dtype), np.full(2, info.max, dtype), dtype=dtype)


@pytest.mark.timeout(400)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(LEAVES, min_size=4, max_size=6), LEAVES, st.booleans())
@example([widest(dtype) for dtype in FLOATS + INTEGERS], widest("uint64"), False)
@example([widest("float32")], Box(0, 2**63 - 1, (4,), np.int64), True)
def test_any_legal_space(leaves, action, sample):
    observation = Dict(first=leaves[0], rest=Tuple(leaves))
    config = short("ppo", max_env_step=16, collect={"n_sample": 16}, model={"hidden": [4]}, env={"max_retry": 0})
    summary = train(
        config | {"env": {"max_retry": 0, "manager": "base"}}, env_fn=partial(Anything, observation, action)
    )
    assert summary["eval_return"] == 1
    policy, obs = ding_like.load_policy(summary["run_dir"]), near_zero(observation, np.random.default_rng(0))
    assert action.contains(policy.act(obs, sample=sample))

    policy.export("policy.onnx", sample=sample)
    session, spaces = onnxruntime.InferenceSession("policy.onnx"), Spaces(observation, action)
    values = [
        np.asarray(it, leaf.dtype)[None] for it, leaf in zip([obs["first"], *obs["rest"]], spaces.leaves, strict=True)
    ]
    (actions,) = session.run(None, {end.name: it for end, it in zip(session.get_inputs(), values, strict=True)})
    assert action.contains(actions[0, ...])


@pytest.mark.parametrize("space", [Text(5), OneOf([Discrete(2), Box(0, 1, (2,))])])
def test_the_refusal_of_other_spaces_names_a_wrapper_that_works(space):
    with pytest.raises(ConfigError, match="FlattenObservation"):
        train(short("ppo"), env_fn=lambda: Anything(space, Discrete(2)))
    flattened = train(short("ppo"), env_fn=lambda: gym.wrappers.FlattenObservation(Anything(space, Discrete(2))))
    assert flattened["eval_return"] == 1
