"""Envs as DI-engine's users write them: built at the first reset, and seeded through numpy's global generator."""

import gymnasium as gym
import numpy as np

from ding_like.compat import ENV_REGISTRY, BaseEnv, BaseEnvTimestep, affine_transform, to_ndarray


@ENV_REGISTRY.register("pole")
class PoleEnv(BaseEnv):
    env_id = "CartPole-v1"

    def __init__(self, cfg):
        self._cfg, self._inner = cfg, None

    def seed(self, seed, dynamic_seed=True):
        self._seed, self._dynamic_seed = seed, dynamic_seed
        np.random.seed(seed)

    def reset(self):
        self._inner = self._inner or gym.make(self.env_id, max_episode_steps=200)
        self._total = 0.0
        return to_ndarray(self._inner.reset(seed=self._seed + self._dynamic_seed * np.random.randint(1000))[0])

    def step(self, action):
        obs, reward, terminated, truncated, info = self._inner.step(self._converted(action))
        self._total += reward
        if done := terminated or truncated:
            info["eval_episode_return"] = self._total
        return BaseEnvTimestep(to_ndarray(obs), to_ndarray([reward], np.float32), done, info)

    def close(self):
        self._inner.close()

    @property
    def observation_space(self):
        return self._inner.observation_space

    @property
    def action_space(self):
        return self._inner.action_space

    def _converted(self, action):
        assert action.shape == (1,)
        return action.item()


@ENV_REGISTRY.register("swing")
class SwingEnv(PoleEnv):
    env_id = "Pendulum-v1"

    def _converted(self, action):
        assert np.abs(action).max() <= 1, "it has been scaled already"
        return affine_transform(action, min_val=-2, max_val=2) if self._cfg.act_scale else action
