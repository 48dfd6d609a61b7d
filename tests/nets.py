"""A model with every kind of part."""

import torch
from torch import nn


class NormedNet(nn.Module):
    """For CartPole, with buffers, dropout, a frozen part and a parameter that no output uses."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.head = nn.Linear(16, 3)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, obs):
        out = self.head(self.frozen(self.body(obs)))
        return {"logits": out[:, :2], "q": out[:, :2], "value": out[:, 2]}
