"""An env's randomness is its own, whichever generator it draws from."""

import functools
import math
import random
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ding_like
from ding_like.envs import global_generators
from ding_like.envs.global_generators import OwnGenerators, seed_globals
from ding_like.envs.reachable import can_reach_global_generators
from ding_like.errors import ConfigError
from ding_like.framework import Role, tag
from tests.envs.driving import collector_envs, drive, opened, seeds_of
from tests.pipelines import train
from tests.quizzes import SOURCES, Global, Guess, quiz
from tests.support import short

DRAWS = [
    random.random,
    lambda: random.gauss(0, 1),
    np.random.random,
    np.random.randn,
    lambda: np.random.randn(700).sum(),
    lambda: torch.rand(()).item(),
    lambda: torch.randn(()).item(),
    lambda: torch.randn((), dtype=torch.float64).item(),
]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(DRAWS)), max_size=30))
def test_each_state_gives_what_it_would_alone_in_a_process(calls):
    """The fourth drawer is the process itself."""
    wanted, got, generators = [], [[] for _ in range(4)], OwnGenerators(3)
    for drawer in range(4):
        seed_globals(drawer)
        wanted.append([draw() for who, draw in calls if who == drawer])
    seed_globals(3)
    with generators:
        for env in range(3):
            generators.seed(env, env)
    for who, draw in calls:
        with generators:
            if who < 3:
                generators.switch(who)
            got[who].append(draw())
    assert got == wanted


def test_the_memory_of_this_torch_is_found():
    """Or every step of every env is a microsecond slower."""
    assert global_generators._address_in_torch(torch) is not None


def calling(function):
    class Env(Guess):
        def draw(self):
            return function() if self.calls > 1000 else 0

    return Env()


def through_a_helper():
    return sum(np.random.randint(2) for _ in "a")


def through_a_module(source=np):
    return source.random.rand()


class Holder:
    draw = staticmethod(lambda: random.random())


RARELY = [
    through_a_helper,
    through_a_module,
    lambda: np.random.seed(1),
    lambda: torch.rand(()),
    lambda: Holder().draw(),
    lambda: __import__("random").random(),
    functools.partial(random.choice, [0, 1]),
    functools.cache(through_a_helper),
    random.random,
    np.random.randn,
    SOURCES["torch"],
]


@pytest.mark.parametrize("function", RARELY)
def test_every_way_to_a_global_generator_is_seen_before_it_is_taken(function):
    assert can_reach_global_generators(calling(function))
    assert can_reach_global_generators(gym.wrappers.TransformReward(gym.make("CartPole-v1"), function))


def test_an_env_that_cannot_reach_them_is_spared_the_swap():
    own = [lambda: np.random.default_rng(0).random(), random.Random(0).random, lambda: np.tanh(math.pi)]
    assert not any(map(can_reach_global_generators, [gym.make("CartPole-v1"), Guess(), *map(calling, own)]))
    with opened(env_fn=Guess, manager="base") as envs:
        assert not envs._manager._may_draw
        envs.set_attr("draw", through_a_helper)
        assert envs._manager._may_draw


def numbers(indices, **env):
    with closing(collector_envs(**env)) as envs:
        envs.open(indices)
        envs.reset()
        return drive(envs, 14)[0]["obs"][..., 0]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "begins"), [("numpy", 0), ("random", 11), ("torch", 11)])
def test_an_env_draws_the_same_in_any_layout_and_unlike_the_others(source, begins):
    env = quiz("Global", source=source, begins=begins)
    whole = numbers(range(4), **env, manager="base")
    assert len(np.unique(whole[begins:])) == whole[begins:].size
    assert np.array_equal(numbers(range(2, 4), **env, manager="base"), whole[:, 2:])
    assert np.array_equal(numbers(range(2, 4), **env, manager="subprocess", per_worker=2), whole[:, 2:])


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv"])
def test_so_do_the_plain_envs_in_a_vector_env(kind):
    env = quiz("globals_in_a_vector", kind=kind, begins=2)
    plain = numbers(range(4), **quiz("Global", begins=2))
    assert np.array_equal(numbers(range(1, 4), **env)[:5], plain[:5, 1:])


def test_an_env_that_seeds_numpy_gets_the_numbers_of_that_seed():
    shown = numbers(range(3), **quiz("Global", seeds=True))[:5, 2]
    assert np.array_equal(shown, np.random.RandomState(seeds_of(2)[0]).randn(5).astype(np.float32))


class Careless(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample() * np.float32(self.np_random.random()), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.slow
def test_an_env_that_seeds_neither_itself_nor_the_space_of_its_class_repeats(caplog):
    whole = numbers(range(4), env_fn=Careless)
    assert len(np.unique(whole)) == whole.size
    assert np.array_equal(numbers(range(2, 4), env_fn=Careless), whole[:, 2:])
    assert caplog.text == ""


class SelfSeeded(Careless):
    def __init__(self, make, seed):
        self.np_random, self.kind = make(seed), type(make(seed))

    def reset(self, *, seed=None, options=None):
        assert type(self.np_random) is self.kind
        return np.float32(self.np_random.random(2)), {}


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_generator_keeps_its_kind_and_a_seed_that_the_constructor_chose(make):
    chosen, unseeded, again = (numbers(range(2), env_fn=lambda it=it: SelfSeeded(make, it)) for it in (7, None, None))
    assert np.array_equal(chosen[:, 0], chosen[:, 1])
    assert np.array_equal(unseeded, again)
    assert not np.array_equal(unseeded[:, 0], unseeded[:, 1])


def test_evaluations_do_not_reseed_the_training_envs():
    shown = []

    @tag(Role.LEARNER, reads=["trajectories"])
    def note(ctx):
        shown.extend(ctx.trajectories.obs[..., 0].flatten().tolist())

    train(short("ppo", env=quiz("Global", seeds=True), eval={"every": 128}), lambda steps, _: steps.insert(1, note))
    assert len(set(shown)) == len(shown) == 640


@pytest.mark.slow
def test_a_late_draw_gives_one_hash_whatever_the_timing_and_the_workers():
    quick, slow = (short("ppo", env=quiz("Global", begins=19, pause=pause)) for pause in (0, 2e-4))
    runs = [ding_like.train(quick), ding_like.train(slow), ding_like.train(quick, workers=4)]
    assert len({run["weights_sha256"] for run in runs}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_envs_leave_the_generators_of_the_program_alone(source):
    with opened(**quiz("Global", source=source, seeds=True)) as envs:
        seed_globals(1)
        wanted = [SOURCES[source]() for _ in range(2)]
        seed_globals(1)
        first = SOURCES[source]()
        drive(envs, 6)
        assert [first, SOURCES[source]()] == wanted


@pytest.mark.parametrize(("name", "shared"), [("ModuleGenerator", "quizzes.SHARED"), ("ClassCounter", "Counter.tasks")])
def test_copies_that_share_other_state_are_named_and_stay_in_one_process(name, shared, caplog):
    with opened(**quiz(name)) as envs:
        assert envs._choice.manager == "base"
    assert f"{shared}, so the result may depend on the number of workers" in caplog.text


def test_a_generator_that_a_function_hands_to_every_copy_is_named(caplog):
    def make(rng=np.random.default_rng(0)):  # noqa: B008
        (env := Guess()).rng = rng
        return env

    with opened(env_fn=make):
        assert "share Guess.rng" in caplog.text


def test_an_env_that_shares_nothing_gets_no_warning(caplog):
    with opened(**quiz("Global")):
        assert caplog.text == ""


ONE = Guess()


class Adapter(Guess):
    def __init__(self, game):
        super().__init__()
        self.game = game


@pytest.mark.parametrize(
    ("env_fn", "settings"),
    [
        (lambda: ONE, {}),
        (lambda: gym.wrappers.TimeLimit(ONE, 9), {"manager": "subprocess", "per_worker": 1}),
        ([Guess, lambda: ONE], {}),
        (lambda: Adapter(gym.wrappers.TimeLimit(ONE, 9)), {}),
        (lambda num_envs: gym.vector.SyncVectorEnv([lambda: ONE] * num_envs), {}),
    ],
)
def test_one_object_for_several_envs_is_refused(env_fn, settings):
    with pytest.raises(ConfigError, match="the same Guess object was given for several envs"):
        train(short("ppo", env=settings), env_fn=env_fn)


def test_the_evaluator_may_not_share_an_env_with_the_collector():
    with pytest.raises(ConfigError, match="the same Guess object"):
        train(short("ppo", env={"num": 2, "eval_num": 2}), env_fn=[Global, lambda: ONE])


def test_every_function_of_a_list_is_trained_on_and_evaluated():
    functions = [lambda pay=pay: gym.wrappers.TransformReward(Guess(), lambda _: pay) for pay in range(8)]
    assert train(short("ppo"), env_fn=functions)["eval_return"] == 5 * 3.5
    with pytest.raises(ConfigError, match=r"got 8 functions, but env\.num is 4"):
        train(short("ppo", env={"num": 4}), env_fn=functions)
