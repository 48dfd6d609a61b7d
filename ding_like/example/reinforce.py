"""An algorithm of your own: REINFORCE (Williams, 1992).

ditask train reinforce:Reinforce --env CartPole-v1
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from ding_like.errors import ConfigError
from ding_like.policy import Policy


class Net(nn.Module):
    def __init__(self, encoder: nn.Module, features: int, actions: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(features, actions)

    def forward(self, obs: Any) -> dict[str, Tensor]:
        return {"logits": self.head(self.encoder(obs))}


class Reinforce(Policy):
    # One gradient step on each rollout, which should be long enough for whole episodes.
    config_defaults: ClassVar = {
        "max_env_step": 200_000,
        "collect": {"n_sample": 4096},
        "learn": {"epochs": 1, "batch_size": None, "learning_rate": {"start": 5e-3, "end": 0}},
    }

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        if not isinstance(self.spaces.action, Discrete):
            raise ConfigError(f"Reinforce needs Discrete actions, but the env has {self.spaces.action}")
        return {"logits": (int(self.spaces.action.n),)}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        return Net(*self.encoder_with_size(encoder), *self.outputs["logits"])

    def noise(self, rng: np.random.Generator, steps: int) -> Any:
        return rng.gumbel(size=(steps, *self.outputs["logits"]))

    def explore(self, out: dict[str, Any], noise: Any, **kwargs: Any) -> dict[str, Any]:
        return {"action": (out["logits"] + noise).argmax(-1)}  # a sample from the softmax

    def exploit(self, out: dict[str, Any]) -> Any:
        return out["logits"].argmax(-1)

    def loss(self, batch: dict[str, Any], progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logp = self.forward(batch)["logits"].log_softmax(-1).gather(-1, batch["action"][:, None])[:, 0]
        ret = batch["ret"]  # without a `value`, the plain discounted return
        baseline = batch.get("whole", batch)["ret"].mean()  # with several learners, `batch` is one's share
        return -(logp * (ret - baseline)).mean(), {"return": baseline}
