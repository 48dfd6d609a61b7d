"""gym, Box2D, MuJoCo and Atari."""

import contextlib
import io
import sys

import numpy as np
import pytest

import ding_like
from ding_like.config.resolve import resolve
from ding_like.envs import factory
from ding_like.envs.factory import Recipe
from ding_like.errors import ConfigError
from tests.envs.driving import collector_envs, drive, opened
from tests.support import short

with contextlib.redirect_stderr(io.StringIO()):
    import gym


class Old(gym.Env):
    """In the form of gym 0.21. Its observation is a pair that ends in a dict, like a newer `reset`'s result."""

    observation_space = gym.spaces.Tuple((gym.spaces.Discrete(9), gym.spaces.Dict(luck=gym.spaces.Box(0, 1, (1,)))))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, ends=None):
        self.ends, self.level = ends, 0

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.steps = 0
        return 0, {"luck": self.rng.random(1)}

    def step(self, action):
        self.steps += 1
        info = {"TimeLimit.truncated": self.ends == "truncated"}
        return (self.steps, {"luck": self.rng.random(1)}), np.ones(1), bool(self.ends) and self.steps == 3, info


class New(Old):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        return super().reset(), {}

    def step(self, action):
        obs, reward, done, _ = super().step(action)
        return obs, reward, done and self.ends == "terminated", done and self.ends == "truncated", {}


gym.register("Old-v0", Old, max_episode_steps=3)


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_both_forms_of_a_gym_env_give_the_same_data(ends):
    results = []
    for kind in (Old, New):
        with opened(env_fn=kind, kwargs={"ends": ends}) as envs:
            results.append(drive(envs, 4)[0])
            envs.set_attr("level", 2)
            assert envs.call("level") == [2] * 4
    np.testing.assert_equal(*results)
    assert results[0][ends][:, 0].tolist() == [False, False, True, False]
    assert not results[0]["truncated" if ends == "terminated" else "terminated"].any()


def test_a_gym_id_keeps_its_time_limit():
    with opened(id="Old-v0") as envs:
        assert drive(envs, 3)[0]["truncated"][:, 0].tolist() == [False, False, True]


def test_gyms_own_env_trains_in_workers():
    env = {"id": "gym.envs.classic_control:CartPoleEnv", "per_worker": 8}
    in_workers, here = (ding_like.train(short("ppo", env=it)) for it in (env, {"id": env["id"], "manager": "base"}))
    assert (in_workers["weights_sha256"], in_workers["train_iter"]) == (here["weights_sha256"], 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env"),
    [("ppo", "LunarLander-v3"), ("ppo", "HalfCheetah-v5"), ("ppo", "ALE/Pong-v5"), ("dqn", "PongNoFrameskip-v4")],
)
def test_an_env_trains_from_its_preset(algo, env):
    config = {
        "algo": algo,
        "max_env_step": 16,
        "env": {"id": env, "num": 1, "manager": "base"},
        "collect": {"n_sample": 16},
        "replay": None if algo == "ppo" else {"warmup": 0, "size": 100},
        "eval": {"episodes": 1, "max_episode_steps": 3},
    }
    assert ding_like.train(config)["train_iter"] > 0


def test_atari_ends_an_episode_with_each_life_only_in_training_and_logs_the_whole_games_score():
    with opened(1, id="ALE/Breakout-v5") as envs:
        arrays, episodes = drive(envs, 300)
    assert (arrays["obs"].shape[2:], arrays["obs"].dtype) == ((4, 84, 84), np.uint8)
    lives = np.flatnonzero(arrays["terminated"])
    assert (episodes[0].length, episodes[0].score) == (lives[4] + 1, arrays["reward"][: lives[4] + 1].sum())

    game = Recipe("ALE/Breakout-v5", {}, training=False).make()
    game.reset(seed=0)
    while not (result := game.step(0))[2]:
        pass
    assert result[4]["lives"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("game", ["ALE/Breakout-v5", "MsPacmanNoFrameskip-v4"])
def test_an_id_is_one_task_under_every_manager(game):
    results = []
    for manager in ("base", "native"):
        with opened(1, id=game, manager=manager) as envs:
            results.append(drive(envs, 230)[0])
    np.testing.assert_equal(*results)
    assert results[0]["terminated"].any()


def test_atari_with_continuous_actions_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"env\.kwargs\.continuous=True does not fit"):
        collector_envs(id="ALE/Pong-v5", kwargs={"continuous": True}).spaces  # noqa: B018


def test_an_id_takes_any_letter_case():
    assert collector_envs(id="cartpole-V1").spaces == collector_envs(id="CartPole-v1").spaces


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(factory, "find_spec", lambda name: None)
    monkeypatch.setattr(factory.gym, "registry", {})
    monkeypatch.setattr(sys.modules["gymnasium.envs.registration"], "registry", {})
    with pytest.raises(ConfigError, match=r"pip install '\.\[atari\]'"):
        collector_envs(id="ALE/Pong-v5").spaces  # noqa: B018


def test_an_id_with_its_module_has_the_preset():
    assert resolve({"algo": "ppo", "env": {"id": "ale_py:ALE/Qbert-v5"}}, [])["env"]["clip_reward"] == 1
