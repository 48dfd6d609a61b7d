import tracemalloc
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.envs.actions import action_adapter
from ding_like.errors import ConfigError, RunError
from tests.envs.driving import collector_envs, seeds_of
from tests.envs.specimens import Masked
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
        ({"id": "CartPole-v1", "manager": "threads"}, "env.manager should be 'auto', 'base', 'subprocess' or 'native'"),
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
        return batch.seen["obs"]

    collector, evaluator = envs(id="CartPole-v1")
    every = starts(collector, range(4))
    np.testing.assert_array_equal(starts(collector, range(2, 4)), every[2:])
    assert len(np.unique(np.concatenate([every, starts(evaluator, range(4))]), axis=0)) == 8


@pytest.mark.parametrize(
    ("space", "chosen", "expected"),
    [
        (Discrete(3, start=-1), [0, 2], [-1, 1]),
        (MultiDiscrete([[2, 3]], np.int8, start=[[5, -1]]), [[1, 0]], [[[6, -1]]]),
        (MultiBinary((2, 1)), [[1, 0]], [[[1], [0]]]),
        (Box(0, 10, (2,), np.int32), [[-3, 0.13]], [[0, 6]]),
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
    [("nan", "observation holds nan"), ("inf", "reward holds inf"), ("shape", r"observation is a float of shape \(\)")],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_data_ends_the_run_before_anything_is_learned_or_saved(fault, message, tmp_path):
    env = {"id": "tests.toys:Counting", "kwargs": {"fault": fault}, "normalize": True}
    policies = []
    with pytest.raises(RunError, match=f"collector env 0, at its step 2: its {message}"):
        train(short("ppo", run_dir="run", env=env), lambda steps, policy: policies.append(policy))
    assert policies[0].learn_mode.normalizer.dump()["return"]["count"] == 0
    assert not (tmp_path / "run" / "ckpt").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result[0].pop("x"), "observation, a dict, lacks the key 'x'"),
        (lambda result: result[0].update(x=np.zeros(4)), r"observation\['x'\] is a ndarray of shape \(4,\)"),
        (lambda result: result[0].update(x=[1, [2], 3]), r"observation\['x'\] cannot be read as an array"),
        (lambda result: result[0].update(x=None), r"observation\['x'\] is None, but must be numeric"),
        (lambda result: result[0].update(x=[0, 1e300, 0]), r"observation\['x'\] holds inf at \[1\], which is not"),
        (lambda result: result[0].update(n=0.5), r"observation\['n'\] holds 0.5, which its space's dtype, int64,"),
        (lambda result: result[0].update(n=3), r"observation\['n'\] holds 3, which is outside Discrete\(3\)"),
        (lambda result: result.__setitem__(1, None), "reward is None"),
        (lambda result: result.__setitem__(1, np.ones(2)), r"reward has the shape \(2,\)"),
        (lambda result: result.__setitem__(2, np.ones(2, bool)), r"terminated has the shape \(2,\)"),
        (lambda result: result[4].clear(), "info lacks the key 'action_mask'"),
        (lambda result: result[4].update(action_mask=[1, 1]), r"action mask.* has the shape \(2,\), but .* \(5,\)"),
        (lambda result: result[4].update(action_mask=[0, -np.inf, 0, 0, 0]), "action mask.* holds -inf"),
        (lambda result: result[4].update(action_mask=[0] * 5), "action_mask allows no action, but its episode has not"),
        (lambda result: result.__setitem__(slice(2, 5), [True, False, {"k": "a"}]), r"info\['k'\] is 'a'"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_broken_contract_names_the_env_the_step_and_the_key(change, message):
    class Broken(Masked):
        def __init__(self):
            super().__init__()
            self.observation_space["n"] = Discrete(3)

        def show(self):
            obs, info = super().show()
            return {**obs, "n": 0}, info

        def step(self, action):
            result = list(super().step(action))
            if self.steps == 3 and self.np_random_seed == seeds_of(5)[0]:
                change(result)
            return result

    with pytest.raises(RunError, match=f"collector env 5, at its step 3: its {message}"):
        train(short("ppo", env={"info_keys": ["k"], "manager": "base"}), env_fn=Broken)


def test_a_mask_that_reset_did_not_give_is_an_error():
    class Late(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 0]}

    with pytest.raises(RunError, match="had none after its first reset"):
        train(short("ppo"), env_fn=Late)


def test_a_bug_in_the_constructor_comes_with_its_traceback():
    with pytest.raises(RunError, match=r"raised ZeroDivisionError(.|\n)*lambda: 1 / 0"):
        train(short("ppo"), env_fn=lambda: 1 / 0)


@pytest.mark.slow
def test_memory_stays_flat_in_an_episode_that_never_ends(monkeypatch):
    monkeypatch.setattr("ding_like.envs.episode_log.MOST_STEPS", 50)
    monkeypatch.setattr("ding_like.envs.episode_log._MOST_ENTRIES", 4)
    sizes = []

    def edit(steps, policy):
        steps.append(lambda ctx: sizes.append(tracemalloc.get_traced_memory()[0]))

    config = short("ppo", max_env_step=128 * 60, learn={"epochs": 1}, eval={"every": None, "max_episode_steps": 5})
    tracemalloc.start()
    try:
        train(config, edit, env_fn=lambda: Counting(length=-1))
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[20] < 40 * 128 * 8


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


@pytest.mark.parametrize("manager", ["base", "subprocess"])
def test_a_list_of_functions_builds_the_envs_in_turn(manager):
    with closing(collector_envs([partial(Counting, length) for length in (2, 3, 4)], manager=manager)) as envs:
        envs.open(range(2, 6))
        envs.reset()
        assert envs.call("length") == [4, 2, 3, 4]
    with pytest.raises(ConfigError, match="list of env functions is for plain envs"):
        collector_envs([Counting], manager="native").open(range(1))


def test_a_score_from_the_info_takes_the_place_of_the_return(caplog):
    class Scored(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"points": 70}

    assert train(short("ppo", env={"score_key": "points"}), env_fn=Scored)["eval_return"] == 70
    assert train(short("ppo", env={"score_key": "pints"}), env_fn=Scored)["eval_return"] is None
    assert "No evaluation episode ended with 'pints'" in caplog.text
