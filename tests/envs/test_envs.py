import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.envs.actions import action_adapter
from ding_like.errors import ConfigError, RunError
from tests.pipelines import train
from tests.support import short
from tests.toys import Counting

gym.register("Counting-v0", Counting)


def envs(**env):
    return make_envs(compile_config({"algo": "ppo", "env": env}))


@pytest.mark.parametrize("name", ["Counting-v0", "tests.toys:Counting", "tests.toys:Counting-v0"])
def test_the_ways_to_name_an_env(name):
    assert envs(id=name)[0].spaces.observation == Counting.observation_space


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, r"needs env\.id"),
        ({"id": "CartPol-v1"}, "Did you mean.*CartPole"),
        ({"id": "CartPole-v9"}, "v9"),
        ({"id": "no such env!"}, "is no Gymnasium id"),
        ({"id": "nowhere:make"}, "no module 'nowhere'.*--package"),
        ({"id": "tests.toys:Countin"}, "Did you mean 'Counting'"),
        ({"id": "builtins:dict"}, "gave a dict"),
        ({"id": "CartPole-v1", "kwargs": {"colour": 1}}, "does not take env.kwargs.*colour"),
        ({"id": "FrozenLake-v1", "kwargs": {"map_name": "5x5"}}, "cannot be made with env.kwargs.*5x5"),
        ({"id": "own.make"}, "write module:callable"),
        ({"id": "Blackjack-v1"}, "Tuple.* is not supported"),
    ],
)
def test_a_bad_env_is_refused(env, message):
    with pytest.raises(ConfigError, match=message):
        envs(**env)[0].spaces  # noqa: B018


def test_an_envs_start_depends_on_the_seed_and_its_index_alone():
    def starts(batch, indices):
        batch.open(indices)
        batch.reset()
        batch.close()
        return batch.obs

    collector, evaluator = envs(id="CartPole-v1")
    every = starts(collector, range(4))
    np.testing.assert_array_equal(starts(collector, range(2, 4)), every[2:])
    assert len(np.unique(np.concatenate([every, starts(evaluator, range(4))]), axis=0)) == 8


@pytest.mark.parametrize(
    ("space", "chosen", "expected"),
    [
        (Discrete(3, start=-1), [0, 2], [-1, 1]),
        (Box(10, 20, (1,)), [[-5], [0.5]], [[10], [17.5]]),
        (Box(-2, 2, (), np.float64), [[0.25], [9]], [0.5, 2]),
        (Box(np.float32([[3, -np.inf, 0]]), np.float32([[3, np.inf, np.inf]])), [[1, 7, -7]], [[[3, 7, 0]]]),
    ],
)
def test_actions_are_legal(space, chosen, expected):
    actions = action_adapter(space)(np.array(chosen))
    assert all(action in space for action in actions)
    assert np.array(actions).tolist() == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", r"observation is \[nan\]"), ("inf", "reward is inf"), ("shape", r"observation is a float of shape \(\)")],
)
def test_bad_data_names_the_env_and_the_step(fault, message):
    with pytest.raises(RunError, match=f"collector env 0, at its step 2: its {message}"):
        train(short("ppo", env={"id": "tests.toys:Counting", "kwargs": {"fault": fault}}))


def test_every_env_that_is_built_is_closed():
    built, closed = [], []

    class Tracked(Counting):
        def __init__(self):
            super().__init__()
            built.append(self)

        def close(self):
            closed.append(self)

    train(short("ppo"), env_fn=Tracked)
    assert len(built) == 1 + 8 + 2
    assert sorted(map(id, closed)) == sorted(map(id, built))


@pytest.mark.parametrize(
    ("method", "old", "message"),
    [
        ("step", lambda self, action: (self.obs, 0, False, {}), "terminated, truncated"),
        ("reset", lambda self, seed=None: self.obs, r"return \(obs, info\)"),
        ("reset", lambda self: (self.obs, {}), "the keyword `seed`"),
    ],
)
def test_an_env_in_gyms_old_form_is_told_the_new_one(method, old, message):
    with pytest.raises(ConfigError, match=message):
        train(short("ppo"), env_fn=type("Old", (Counting,), {method: old}))


def test_an_env_on_the_global_generator_repeats_with_its_seed():
    class Global(Counting):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, np.random.random(), *rest

    assert len({train(short("ppo", seed=seed), env_fn=Global)["eval_return"] for seed in (0, 0, 1)}) == 2
