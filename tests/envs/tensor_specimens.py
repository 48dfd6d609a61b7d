"""One task under each convention for envs of tensors.

Copy `i` counts its steps. It ends after `3 + i % 2` of them: at a time limit, or every third copy for good.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv


class Counters:
    """It writes every result into the same tensors, as simulators do."""

    failures = 0

    def __init__(self, num_envs, device="cpu", fails_at=None, nan_at=None):
        self.num_envs, self.device, self.fails_at, self.nan_at, self.steps = num_envs, device, fails_at, nan_at, 0
        self.single_observation_space, self.single_action_space = Box(-np.inf, np.inf, (1,)), Box(2, 4, (1,))
        self.count, self.final = torch.zeros(2, num_envs, 1, device=device)
        self.index = torch.arange(num_envs, device=device)

    def advance(self, action):
        assert action.device == self.count.device
        assert action.is_meta or ((action >= 2) & (action <= 4)).all() or hasattr(self, "num_actions")
        self.steps += 1
        if self.steps == self.fails_at and not Counters.failures:
            Counters.failures += 1
            raise OSError("the simulator is gone")
        self.count += 1
        done = self.count[:, 0] >= 3 + self.index % 2
        self.final.copy_(self.count)
        reward = torch.full((self.num_envs,), torch.nan if self.steps == self.nan_at else 1.0, device=self.device)
        return reward, done & (self.index % 3 == 0), done & (self.index % 3 != 0)

    def advance_and_restart(self, action):
        reward, terminated, truncated = self.advance(action)
        self.count *= ~(terminated | truncated)[:, None]
        return reward, terminated, truncated


class SameStep(Counters, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return self.count.zero_(), {}

    def step(self, action):
        return self.count, *self.advance_and_restart(action), {"final_obs": self.final}


class NextStep(SameStep):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def step(self, action):
        restarts = self.count[:, 0] >= 3 + self.index % 2
        reward, terminated, truncated = self.advance(action)
        self.count *= ~restarts[:, None]
        return self.count, reward * ~restarts, terminated & ~restarts, truncated & ~restarts, {}


class Undeclared(SameStep):
    metadata = {}  # noqa: RUF012


class LikeManiSkill(Undeclared):
    auto_reset = True

    def step(self, action):
        reward, terminated, truncated = self.advance_and_restart(action)
        ending = {"final_observation": self.final.clone(), "final_info": {"count": self.final[:, 0].clone()}}
        info = {"count": self.count[:, 0]} | (ending if (terminated | truncated).any() else {})
        return self.count, reward, terminated, truncated, info


class LikeIsaacLab(Counters, gym.Env):
    is_vector_env = True

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device)
        self.single_observation_space = gym.spaces.Dict(policy=self.single_observation_space, critic=Box(0, 9, (1,)))

    def reset(self, *, seed=None, options=None):
        return {"policy": self.count.zero_(), "critic": self.final}, {}

    def step(self, action):
        return {"policy": self.count, "critic": self.final}, *self.advance_and_restart(action), {}


class LikeRslRl(Counters):
    num_actions = 1

    def get_observations(self):
        return {"actor": self.count, "critic": self.final}

    def step(self, action):
        reward, terminated, truncated = self.advance_and_restart(action)
        return (
            self.get_observations(),
            reward,
            (terminated | truncated).long(),
            {"time_outs": truncated, "log": {"/x": 7.0}},
        )


class LikeRslRlWithFinals(LikeRslRl):
    def step(self, action):
        *result, extras = super().step(action)
        return *result, extras | {"final_obs": {"actor": self.final}}


class Recording(SameStep):
    """Only the even copies give a number, and a score of their own."""

    def step(self, action):
        *result, info = super().step(action)
        is_even, scores = self.index % 2 == 0, torch.full((self.num_envs,), 4.0)
        return *result, info | {"far": 7.0 * is_even, "_far": is_even, "episode": {"r": scores}, "_episode": is_even}


class WithoutAnActor(LikeRslRl):
    def get_observations(self):
        return {"joints": self.count, "critic": self.count}


class Masked(SameStep):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.single_action_space = Discrete(5)
        self.info = {"action_mask": (torch.arange(5) >= 2).expand(num_envs, 5)}

    def reset(self, *, seed=None, options=None):
        return self.count.zero_(), self.info

    def step(self, action):
        return self.count, *self.advance_and_restart(action), {"final_obs": self.final, **self.info}


def cart_poles(num_envs):
    return gym.wrappers.vector.NumpyToTorch(gym.make_vec("CartPole-v1", num_envs))
