"""TD3 with behaviour cloning (Fujimoto and Gu, 2021)."""

from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from ding_like.config import Key, NonNegative
from ding_like.learning import Measured, Tree, q_values
from ding_like.policy.common_settings import OFFLINE_BY_SPACES, OFFLINE_DEFAULTS
from ding_like.policy.td3 import TD3Policy


class TD3BCPolicy(TD3Policy):
    """Its actor follows the critic, but stays near the recorded actions, since only their values are known."""

    name = config_from = "td3bc"
    config_keys: ClassVar = {"learn.q_weight": Key(0.5, NonNegative)}
    config_defaults: ClassVar = {
        **OFFLINE_DEFAULTS,
        "learn": {**OFFLINE_DEFAULTS["learn"], "tau": 0.005, "policy_delay": 1},
    }
    config_by_spaces: ClassVar = OFFLINE_BY_SPACES
    config_presets: ClassVar = {"Pendulum-v1": {"learn": {"q_weight": 10.0}}}

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        action = self.forward(batch)["mean"].tanh()
        q, distance = q_values(self.model, self.critic_input(batch), action)[0], F.mse_loss(action, batch["action"])
        return distance - self.cfg.learn.q_weight * q.mean() / (q.detach().abs().mean() + 1e-8), {
            "policy_loss": distance
        }
