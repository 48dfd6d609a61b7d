import math
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import ding_like
from ding_like.envs.factory import Recipe
from ding_like.envs.managers.probe import probe
from ding_like.envs.managers.protocol import Timeouts
from ding_like.errors import ConfigError
from tests.envs.driving import drive, opened
from tests.pipelines import train, weights_of
from tests.support import short

envpool = pytest.importorskip("envpool")


def make(num_envs, task="CartPole-v1", **settings):
    return envpool.make_gymnasium(task, num_envs=num_envs, **settings)


def after_pushing_left(state):
    """The next state and whether it is terminal, by Gymnasium's own CartPole."""
    cart = CartPoleEnv()
    cart.state = state.astype(float)
    obs, _, terminated, *_ = cart.step(0)
    return obs, terminated


@pytest.mark.parametrize("limit", [4, 500])
def test_transitions_follow_the_dynamics(limit):
    with opened(5, make, kwargs={"max_episode_steps": limit, "num_threads": 3}) as envs:
        arrays, episodes = drive(envs, 40)
    lengths = []
    for env in range(5):
        length, ended, last = 0, False, None
        for step in range(40):
            row = {name: arrays[name][step, env] for name in arrays}
            assert row["valid"] != ended
            if ended:
                length, ended = 0, False
                continue
            assert (row["obs"] == last).all() if length else abs(row["obs"]).max() <= 0.05
            last, length = row["next_obs"], length + 1
            expected, fell = after_pushing_left(row["obs"])
            assert last == pytest.approx(expected, abs=1e-5)
            assert (row["reward"], row["terminated"], row["truncated"]) == (1, fell, length == limit)
            if ended := fell or length == limit:
                lengths.append((env, length, length))
    assert len(lengths) >= 15
    assert sorted((it.env, it.score, it.length) for it in episodes) == sorted(lengths)


@pytest.mark.parametrize("settings", [{}, {"seed": 7}, {"seed": [1, 2]}])
def test_each_seed_collector_and_round_has_its_own_starts(settings):
    def starts(seed=0, first=0, run=0):
        with opened(2, make, kwargs=settings, seed=seed) as envs:
            envs.close()
            envs.open(range(first, first + 2))
            envs.reset(5)
            envs.reset(run)
            return drive(envs, 1)[0]["obs"][0, :, 0].tolist()

    assert starts() == starts()
    assert len({*starts(), *starts(seed=1), *starts(first=2), *starts(run=1)}) == 8


def test_an_env_with_its_own_seed_does_not_depend_on_the_others():
    env = Recipe(None, {}, make).make_vector(2)
    one, other = env.reset(seed=[2**31 - 1, 6])[0], env.reset(seed=[6, 7])[0]
    env.close()
    assert one[1].tolist() == other[0].tolist() != other[1].tolist()


def test_the_runs_seed_decides_the_weights():
    def weights(seed):
        model = weights_of(train(short("ppo", seed=seed, max_env_step=200), env_fn=make))
        return np.concatenate([np.ravel(it) for it in model.values()]).tolist()

    assert weights(0) == weights(0) != weights(1)


@pytest.mark.slow
def test_two_collectors_give_the_weights_of_one():
    config = short("ppo", env={"id": f"{__name__}:make"})
    assert ding_like.train(config)["weights_sha256"] == ding_like.train(config, 4)["weights_sha256"]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_wrappers_are_kept_and_the_pool_under_them_is_seeded():
    def doubled(num_envs):
        return gym.wrappers.vector.TransformReward(make(num_envs), lambda reward: 2 * reward)

    with opened(2, make) as plain, opened(2, doubled) as wrapped:
        ours, theirs = drive(plain, 3)[0], drive(wrapped, 3)[0]
    assert ours["obs"].tolist() == theirs["obs"].tolist()
    assert theirs["reward"].tolist() == [[2, 2]] * 3


def test_atari_logs_whole_games_unclipped():
    settings = {"task": "SpaceInvaders-v5", "episodic_life": True, "reward_clip": True}

    def first_game(training, **changes):
        env, rewards, scores = Recipe(None, settings | changes, make, training).make_vector(1), [], []
        info = env.reset(seed=0)[1]
        while info["lives"][0]:
            _, reward, terminated, _, info = env.step(np.ones(1, int))
            rewards.append(reward[0])
            scores += [info["episode"]["r"][0]] * int(terminated[0])
        next_game = env.step(np.ones(1, int))[4]["episode"]["r"][0]
        env.close()
        return rewards, scores, next_game

    clipped, scores, _ = first_game(True)
    points = sum(first_game(True, reward_clip=False)[0])
    assert points > sum(clipped) > 0
    assert scores == pytest.approx([math.nan, math.nan, points], nan_ok=True)
    clipped, [score], next_game = first_game(False)
    assert score >= 5 * sum(clipped) > next_game == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda num_envs: make(num_envs, batch_size=1), "asynchronous: its batch_size is 1"),
        (lambda num_envs: make(num_envs, "TicTacToe-v1"), "has 2 players"),
        (lambda num_envs: envpool.make_dm("CartPole-v1", num_envs=num_envs), "envpool.make_gymnasium"),
        (lambda: gym.Wrapper(make(2)), r"only in gymnasium\.wrappers\.vector"),
        (
            lambda num_envs: gym.wrappers.vector.RecordEpisodeStatistics(make(1, "Pong-v5", reward_clip=True)),
            "does not see a game's score",
        ),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ConfigError, match=message), opened(2, function):
        pass


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_pool_from_before_a_fork_works_in_it():
    pool = make(2)
    pool.reset()
    found = probe(Recipe(None, {}, lambda: pool), "auto", Timeouts(20, 20, 20), 0, here=False)
    assert (found.vector, found.fixed_count) == (True, 2)


def test_resets_leave_no_threads():
    def native_threads():
        return psutil.Process().num_threads() - threading.active_count()

    before, env = native_threads(), Recipe(None, {"num_threads": 4}, make).make_vector(4)
    for seed in range(5):
        env.reset(seed=seed)
    assert native_threads() > before
    env.close()
    assert native_threads() < before + 4


def test_other_envs_do_not_import_it():
    code = "from ding_like.envs.factory import *; Recipe('CartPole-v1', {}).make_vector(2); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ding_like.envs.adapters.env_pool" in modules
    assert "envpool" not in modules
