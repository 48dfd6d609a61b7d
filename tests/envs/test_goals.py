"""A goal env works with hindsight, or its fault is named."""

import gymnasium as gym
import numpy as np
import pytest

from ding_like.envs import GoalEnv, Spaces
from ding_like.errors import ConfigError, RunError
from ding_like.example.envs.bit_flip import BitFlip
from tests.pipelines import train
from tests.support import short
from tests.toys import Roaming


def weights(env_fn, steps=256, **env):
    config = short("dqn", max_env_step=steps, replay={"hindsight": True}, env={"manager": "base", **env})
    return train(config, env_fn=env_fn)["weights_sha256"]


class OneAtATime(Roaming):
    def compute_terminated(self, achieved, desired, info):
        return abs(achieved.item() - desired.item()) < 0.5


class OneNumberForAll(Roaming):
    def compute_terminated(self, achieved, desired, info):
        return np.linalg.norm(achieved - desired) < 0.5


class OnlyBatches(gym.Wrapper):
    def compute_reward(self, achieved, desired, info):
        return (np.abs(achieved - desired)[:, 0] < 0.5) - 1.0


class FromInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"cost": 1.0}

    def compute_reward(self, achieved, desired, info):
        return self.env.compute_terminated(achieved, desired, info) - info["cost"]


class OwnGoal(Roaming):
    def compute_reward(self, achieved, desired, info):
        return np.zeros(achieved.shape[:-1]) + self.goal[0] * 0


class Infinite(Roaming):
    def compute_reward(self, achieved, desired, info):
        return np.where(achieved == desired, np.inf, -1)[..., 0]


class RareBonus(gym.Wrapper):
    steps = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        return obs, 100 if self.steps == 80 else reward, *rest


class WithoutRewards(gym.Env):
    observation_space, action_space = Roaming.observation_space, gym.spaces.Discrete(3)

    def __init__(self):
        inner = Roaming()
        self.reset, self.step = inner.reset, inner.step


def test_any_way_to_write_compute_reward_gives_the_same_run():
    results = [weights(it) for it in (Roaming, OneAtATime, OneNumberForAll, lambda: OnlyBatches(Roaming()))]
    assert len({*results, weights(lambda: FromInfo(Roaming()), step_info_keys="cost")}) == 1


def test_a_vector_env_is_asked_through_one_of_its_envs():
    assert weights(lambda num_envs: gym.vector.SyncVectorEnv([Roaming] * num_envs), manager="native")


@pytest.mark.parametrize(
    ("env_fn", "error", "message"),
    [
        (None, ConfigError, "needs a goal env, whose observation is a Dict with achieved_goal"),
        (WithoutRewards, ConfigError, "the env has no method compute_reward"),
        (OwnGoal, RunError, "must use its argument desired_goal"),
        (Infinite, RunError, "gave inf for the achieved goal"),
        (lambda: RareBonus(Roaming()), RunError, "for 8 of 6.. steps .* for 100"),
        (lambda: FromInfo(Roaming()), RunError, "failed on the key 'cost'.* env.step_info_keys"),
        (lambda: gym.wrappers.TransformReward(Roaming(), lambda it: 2 * it), RunError, "such as -1 for -2"),
    ],
)
def test_a_fault_is_named(env_fn, error, message):
    with pytest.raises(error, match=message):
        weights(env_fn, 704)


def test_a_method_that_is_not_implemented_counts_as_absent():
    class Abstract(BitFlip):
        def compute_terminated(self, *goals):
            raise NotImplementedError

    env, bits = Abstract(2), np.zeros((3, 2))
    goals = GoalEnv(Spaces(env.observation_space, env.action_space))
    goals.open(env)
    assert goals.terminations(bits, bits, {}) is None
    with pytest.raises(RunError, match="compute_reward, which is not implemented"):
        goals.rewards(bits, bits, {})
