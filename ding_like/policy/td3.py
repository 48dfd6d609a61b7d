"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.learning.losses import Measured, q_loss
from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.learning.q_critic import count_actions, critic_then_actor, normal_and_uniform, q_values, squash
from ding_like.learning.stock_networks import actor_with_q
from ding_like.learning.target import Target
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.values.tree import Tree


class TD3Policy(Policy):
    """For a Box of actions with finite bounds."""

    name = config_from = "td3"
    off_policy = warms_up_at_random = has_q_critic = True

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = count_actions(self.spaces.action, "TD3")
        return {"mean": (self._actions,)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return actor_with_q(self, encoder, self._actions)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return normal_and_uniform(rng, steps, self._actions)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        if kwargs["at_random"]:
            return {"action": noise[:, 1]}
        return {"action": (self.exploit(out) + self.cfg.collect.noise * noise[:, 0]).clip(-1, 1)}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = squash(out["mean"])
        return action

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        return torch.clamp(out["mean"].tanh() + self.cfg.collect.noise * torch.randn_like(out["mean"]), -1, 1)

    def start_learning(self, weights: FlatWeights) -> None:
        self._target = Target(weights)

    def list_objectives(self) -> list[Objective]:
        learn, losses = self.cfg.learn, (self.loss, self.actor_loss)
        return critic_then_actor(
            self.model, learn, losses, lambda: self._target.follow(learn.tau), every=learn.policy_delay
        )

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The critics'. Noise on the next action keeps the actor from a narrow peak in their error."""
        learn = self.cfg.learn
        with torch.no_grad():
            action = self.forward(batch, "next_", self._target.model)["mean"].tanh()
            noise = (learn.target_noise * torch.randn_like(action)).clamp(
                -learn.target_noise_clip, learn.target_noise_clip
            )
            next_qs = q_values(self._target.model, batch["next_obs"], (action + noise).clamp(-1, 1))
            target = self.bootstrapped(batch, reduce(torch.minimum, next_qs))
        return q_loss(F.mse_loss, q_values(self.model, batch["obs"], batch["action"]), target, batch.get("importance"))

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        return -q_values(self.model, batch["obs"], self.forward(batch)["mean"].tanh())[0].mean(), {}

    def state_dict(self) -> dict[str, Any]:
        return {"target": self._target.dump()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._target.load(state["target"])
