"""A score has one meaning, whatever wraps the env and whichever episodes give the key."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.monitor import Monitor

import ding_like
from ding_like.errors import ConfigError
from ding_like.run import read_checkpoint
from tests.envs.driving import drive, opened
from tests.pipelines import train
from tests.quizzes import Delivery, Guess, TwoLives, Wage, quiz
from tests.support import read_metrics, short

WRAPPERS = gym.wrappers


def column(summary, name):
    return [row[name] for row in read_metrics(summary["run_dir"], name)]


def vector_wage(num_envs):
    recorded = WRAPPERS.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Wage] * num_envs))
    return WRAPPERS.vector.ClipReward(recorded, -1, 1)


WAGES = {
    "normalised": lambda: WRAPPERS.NormalizeReward(WRAPPERS.RecordEpisodeStatistics(Wage())),
    "normalised, not recorded": lambda: WRAPPERS.NormalizeReward(Wage()),
    "clipped": lambda: WRAPPERS.ClipReward(WRAPPERS.RecordEpisodeStatistics(Wage(), stats_key="game"), -1, 1),
    "lives": lambda: TwoLives(WRAPPERS.RecordEpisodeStatistics(Wage())),
    "lives, Monitor": lambda: TwoLives(Monitor(Wage())),
    "vector": vector_wage,
    "normalised vector": lambda num_envs: WRAPPERS.vector.NormalizeReward(gym.vector.SyncVectorEnv([Wage] * num_envs)),
}


@pytest.mark.parametrize("case", WAGES)
def test_the_score_is_that_of_the_env_inside_the_wrappers(case):
    summary = train(short("ppo", max_env_step=256), env_fn=WAGES[case])
    assert {*column(summary, "collect/return"), *column(summary, "eval/return")} == {500}
    assert set(column(summary, "eval/length")) == {5}


def test_a_time_limit_outside_the_recorder_still_ends_the_episode():
    with opened(1, lambda: WRAPPERS.TimeLimit(WRAPPERS.RecordEpisodeStatistics(Wage()), 3)) as envs:
        assert [(episode.score, episode.length) for episode in drive(envs, 7)[1]] == [(300, 3)] * 2


@pytest.mark.slow
def test_the_statistics_of_normalising_wrappers_reach_the_evaluator_the_checkpoint_and_the_export():
    env = quiz("as_in_cleanrl", unit=300, offset=5000)
    summary = ding_like.train(short("ppo", max_env_step=1536, env=env, learn={"epochs": 8, "learning_rate": 3e-3}))
    assert summary["eval_return"] == 5
    statistics = read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["normalizer"]
    assert statistics["obs"]["0"]["mean"] == pytest.approx([5150, 5000], abs=20)
    assert statistics["return"]["count"] == 1536
    policy, raw = ding_like.load_policy(summary["run_dir"], "latest"), np.float32([[5000, 5000], [5300, 5000]])
    policy.export("policy.onnx")
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": raw})[0].tolist() == [0, 1]
    assert [policy.act(obs) for obs in raw] == [0, 1]


def frozen():
    env = WRAPPERS.NormalizeObservation(Guess(offset=50))
    env.update_running_mean, env.obs_rms.mean[:] = False, 50
    return env


@pytest.mark.parametrize(
    ("env_fn", "settings"),
    [(frozen, {}), (lambda: WRAPPERS.NormalizeObservation(Guess(offset=50)), {"take_over_wrappers": False})],
)
def test_a_wrapper_with_frozen_statistics_or_under_the_old_setting_stays(env_fn, settings):
    with opened(env_fn=env_fn, **settings) as envs:
        assert envs.spaces.normalized == ()
        assert abs(drive(envs, 3)[0]["obs"]).max() < 5


def test_a_wrapper_that_needs_the_normalised_values_is_refused():
    with pytest.raises(ConfigError, match="TransformReward changes what NormalizeReward gives"):
        train(short("ppo"), env_fn=lambda: WRAPPERS.TransformReward(WRAPPERS.NormalizeReward(Wage()), np.tanh))


class Changing(gym.Wrapper):
    def __init__(self, env, obs=lambda it: it, reward=lambda it: it):
        super().__init__(env)
        self.changes = obs, reward

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self.changes[0](obs), self.changes[1](reward), *rest


class Doubling(WRAPPERS.NormalizeObservation):
    def observation(self, observation):
        return 2 * super().observation(observation)


def clip(value):
    return np.clip(value, -10, 10)


@pytest.mark.parametrize(
    "env_fn",
    [
        lambda: Changing(WRAPPERS.NormalizeObservation(Guess()), obs=clip),
        lambda: Changing(WRAPPERS.NormalizeReward(Guess()), reward=clip),
        lambda: Doubling(Guess()),
    ],
)
def test_so_is_a_step_or_a_subclass_of_ones_own(env_fn):
    with pytest.raises(ConfigError, match=r"(Changing|Doubling) changes what .* gives"):
        train(short("ppo"), env_fn=env_fn)


def test_a_wrapper_that_changes_only_the_other_value_stays():
    with opened(1, lambda: Changing(WRAPPERS.NormalizeObservation(Wage()), reward=clip)) as envs:
        assert (envs.spaces.normalized, drive(envs, 5)[1][0].score) == (("obs",), 50)


KEYS = ["is_success", "arrived", "minutes", "cost.fuel"]


def deliveries(score_key, env_fn=Delivery):
    env = {"score_key": score_key, "info_keys": KEYS, "eval_num": 1}
    return train(short("ppo", env=env, eval={"episodes": 8, "every": None, "stop_value": 0.9}), env_fn=env_fn)


@pytest.mark.parametrize("env_fn", [Delivery, lambda num_envs: gym.vector.SyncVectorEnv([Delivery] * num_envs)])
def test_a_missing_flag_is_false_and_a_missing_number_is_left_out_and_counted(env_fn):
    summary = deliveries("is_success", env_fn)
    (row,) = read_metrics(summary["run_dir"], "eval/return")
    assert {key.removeprefix("eval/"): value for key, value in row.items() if key.count("/") == 2} == {
        "info/is_success": 0.25,
        "info/arrived": 0.25,
        "info/minutes": 7,
        "info/cost.fuel": 3,
        "missing/minutes": 6,
        "missing/cost.fuel": 6,
    }
    assert row["eval/return"] == np.mean(column(summary, "collect/return")) == 0.25


def test_a_score_that_is_a_number_is_never_mixed_with_rewards():
    summary = deliveries("cost.fuel")
    assert {summary["eval_return"], *column(summary, "collect/return")} == {3}
    assert len(column(summary, "collect/missing/cost.fuel")) == 3 * len(column(summary, "collect/return"))


def test_a_key_that_no_episode_gives_is_no_score(caplog):
    summary = deliveries("minuts")
    assert (summary["eval_return"], summary["best_eval_return"], column(summary, "collect/return")) == (None, None, [])
    assert "No evaluation episode ended with 'minuts'" in caplog.text
