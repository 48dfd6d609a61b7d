"""An algorithm with keys of its own: C51, a distributional DQN (Bellemare et al., 2017).

ditask train c51:C51 --env CartPole-v1 --set learn.atoms=21
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ding_like.config import Count, Key
from ding_like.errors import ConfigError
from ding_like.policy import DQNPolicy


class Net(nn.Module):
    """For each action, a distribution of the return over the `atoms`, and its mean."""

    atoms: Tensor

    def __init__(self, encoder: nn.Module, features: int, actions: int, atoms: Tensor) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(features, actions * len(atoms))
        self.register_buffer("atoms", atoms)

    def forward(self, obs: Any) -> dict[str, Tensor]:
        log_p = self.head(self.encoder(obs)).unflatten(-1, (-1, len(self.atoms))).log_softmax(-1)
        return {"log_p": log_p, "q": (log_p.exp() * self.atoms).sum(-1)}


class C51(DQNPolicy):
    config_keys: ClassVar = {
        "learn.atoms": Key(51, Annotated[Count, Field(ge=2)]),
        "learn.lowest_return": Key(-10.0),
        "learn.highest_return": Key(10.0),
    }
    config_presets: ClassVar = {"CartPole-v1": {"learn": {"lowest_return": 0, "highest_return": 100}}}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        learn = self.cfg.learn
        if learn.lowest_return >= learn.highest_return:
            raise ConfigError("learn.lowest_return must be below learn.highest_return")
        atoms = torch.linspace(learn.lowest_return, learn.highest_return, learn.atoms)
        return Net(*self.encoder_with_size(encoder), self.outputs["q"][0], atoms)

    def loss(self, batch: dict[str, Any], progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        atoms: Any = self.model.atoms
        rows = torch.arange(len(batch["action"]), device=progress.device)
        with torch.no_grad():
            following = self.forward(batch, "next_", self.stock_target.model)
            chooser = self.forward(batch, "next_") if self.cfg.learn.double_q else following
            p = following["log_p"][rows, chooser["q"].argmax(-1)].exp()
            moved = self.bootstrapped(batch, atoms.expand_as(p)).clamp(atoms[0], atoms[-1])
            # The probability of each moved atom goes to the two atoms beside it.
            nearness = (1 - (moved[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])).relu()
            target = (p[:, :, None] * nearness).sum(1)
        errors = -(target * self.forward(batch)["log_p"][rows, batch["action"]]).sum(-1)
        return (errors * batch.get("importance", 1)).mean(), {"td_error": errors.detach()}
