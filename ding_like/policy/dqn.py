"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config.schedule import Every
from ding_like.errors import ConfigError
from ding_like.learning.losses import Measured, q_loss
from ding_like.learning.policy import Policy
from ding_like.learning.target import Target
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.model.networks import QNetwork
from ding_like.values.tree import Tree


class DQNPolicy(Policy):
    """Epsilon-greedy over Discrete actions, with the Huber loss and a target network."""

    name = "dqn"
    off_policy = True
    needs_eps = True

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        if not isinstance(self.spaces.action, Discrete):
            raise ConfigError(f"DQN needs Discrete actions, but the env has {self.spaces.action}. Use PPO for these.")
        self._actions = int(self.spaces.action.n)
        return {"q": (self._actions,)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return QNetwork(*self.encoder_with_size(encoder), self._actions, self.cfg.model)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.random((steps, 2))

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        if self.spaces.mask:
            legal_so_far = (out["q"] > -np.inf).cumsum(-1)
            at_random = (legal_so_far > noise[:, 1:] * legal_so_far[:, -1:]).argmax(-1)
        else:
            at_random = (noise[:, 1] * self._actions).astype(np.int64)
        return {"action": np.where(noise[:, 0] < kwargs["eps"], at_random, self.exploit(out))}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = out["q"].argmax(-1)
        return action

    def start_learning(self, weights: FlatWeights) -> None:
        self._trailing, self._target_is_due = Target(weights), Every(self.cfg.learn.target_update)
        self._target = self._trailing.model

    def before_updates(self, env_step: int) -> None:
        if self._target_is_due(env_step):
            self._trailing.follow(self.cfg.learn.tau)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        with torch.no_grad():
            next_q = self.forward(batch, "next_", self._target)["q"]
            chooser = self.forward(batch, "next_")["q"] if self.cfg.learn.double_q else None
            target = self.bootstrapped(batch, best_value(next_q, chooser))
        q = self.forward(batch)["q"].gather(-1, batch["action"].unsqueeze(-1)).squeeze(-1)
        return q_loss(F.smooth_l1_loss, [q], target, batch.get("importance"))

    def state_dict(self) -> dict[str, Any]:
        return {"target": self._trailing.dump(), "target_step": self._target_is_due.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trailing.load(state["target"])
        self._target_is_due(state["target_step"])


def best_value(next_q: Tensor, chooser: Tensor | None) -> Tensor:
    """`next_q [B, A]` is the target network's. In double Q-learning `chooser [B, A]` picks the action to value."""
    return next_q.amax(-1) if chooser is None else next_q.gather(-1, chooser.argmax(-1, keepdim=True)).squeeze(-1)
