"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config.schedule import Every
from ding_like.errors import ConfigError
from ding_like.model.layers import Array
from ding_like.model.networks import QNetwork
from ding_like.policy.base import Policy
from ding_like.policy.returns import td_target
from ding_like.policy.weights import FlatWeights
from ding_like.tree import Tree


class DQNPolicy(Policy):
    name = "dqn"
    off_policy = True
    needs_eps = True

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        if not isinstance(self.spaces.action, Discrete):
            raise ConfigError(f"DQN needs Discrete actions, but the env has {self.spaces.action}. Use PPO for these.")
        self._actions = int(self.spaces.action.n)
        return {"q": (self._actions,)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return QNetwork(*self.encoder_with_size(encoder), self._actions, self.cfg.model.dueling)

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
        self._target = copy.deepcopy(self.model).eval()
        self._weights, self._target_weights = weights, FlatWeights(self._target)
        self._target_is_due = Every(self.cfg.learn.target_update)

    def before_updates(self, env_step: int) -> None:
        if self._target_is_due(env_step):
            self._target_weights.move_towards(self._weights, self.cfg.learn.tau)

    def loss(self, batch: Tree, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            next_q = self.forward(batch, "next_", self._target)["q"]
            chooser = self.forward(batch, "next_")["q"] if self.cfg.learn.double_q else None
            final = batch["terminated"]
            if self.spaces.mask:  # a time limit may leave no legal action to bootstrap from
                final = final | ~batch["next_action_mask"].any(-1)
            target = q_target(batch["reward"], next_q, chooser, final, self.cfg.learn.discount)
        q = self.forward(batch)["q"].gather(-1, batch["action"].unsqueeze(-1)).squeeze(-1)
        return F.smooth_l1_loss(q, target), {"q": q.mean()}

    def state_dict(self) -> dict[str, Any]:
        target = self._target_weights.by_name(self._target_weights.dump())
        return {"target": target, "target_step": self._target_is_due.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._target_weights.load_named(state["target"])
        self._target_is_due(state["target_step"])


def q_target(reward: Tensor, next_q: Tensor, chooser: Tensor | None, terminated: Tensor, discount: float) -> Tensor:
    """`next_q [B, A]` is the target network's. In double Q-learning `chooser [B, A]` picks the action to value."""
    best = next_q.amax(-1) if chooser is None else next_q.gather(-1, chooser.argmax(-1, keepdim=True)).squeeze(-1)
    return td_target(reward, best, terminated, discount)
