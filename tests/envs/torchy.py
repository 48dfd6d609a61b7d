import torch

from tests.envs.specimens import Steps


class Torchy(Steps):
    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        obs["luck"][0] = torch.rand(())
        return obs, info
