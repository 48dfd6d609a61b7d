"""The job shop's network."""

import torch
from torch import Tensor, nn


class JobScorer(nn.Module):
    """Scores every job with the same weights, so their order and their number do not matter."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(features, width), nn.Tanh())
        self.actor = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, 1))
        self.critic = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        jobs = self.embed(obs["jobs"])
        shop = jobs.mean(1)
        # The policy applies obs["action_mask"] to these logits itself.
        logits = self.actor(torch.cat([jobs, shop[:, None].expand_as(jobs)], -1))
        return {"logits": logits.squeeze(-1), "value": self.critic(shop).squeeze(-1)}
