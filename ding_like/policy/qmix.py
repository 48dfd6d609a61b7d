"""QMIX (Rashid et al., 2018), and with `model.mixer: sum` VDN (Sunehag et al., 2018)."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config import Count, Key
from ding_like.learning import Measured, Mixer, Tree, q_loss
from ding_like.policy.common_settings import FORAGING, SPREAD, falling
from ding_like.policy.dqn import DQNPolicy

_PRESETS: dict[str, dict[str, Any]] = {
    SPREAD: {
        "max_env_step": 500_000,
        "env": {"num": 16, "normalize": "reward"},
        "collect": {"n_sample": 128, "eps": {"end": 0.02}},
        "learn": {"updates": 8, "learning_rate": falling(1e-3), "discount": 0.9},
        "replay": {"size": 200_000, "nstep": 5},
        "eval": {"every": 100_000, "episodes": 50},
    },
    # An agent that sees only its neighbourhood needs a memory to search the field.
    FORAGING: {
        "max_env_step": 1_200_000,
        "env": {"num": 16, "normalize": "reward"},
        "model": {"hidden": [64], "rnn": "gru"},
        "collect": {"n_sample": 128, "eps": {"fraction": 0.07}},
        "learn": {"updates": 2, "learning_rate": {"start": 2e-3, "end": 2e-4}, "discount": 0.97},
        "replay": {"nstep": 5, "burn_in": 4},
        "eval": {"every": 100_000, "episodes": 50},
    },
}


class QMIXPolicy(DQNPolicy):
    """Each agent rates its own actions. A mixer joins the ratings, and learns from the sum of the agents' rewards."""

    name = config_from = "qmix"
    sees_team_state = trains_as_team = True
    config_keys: ClassVar = {
        "model.mixer": Key("qmix", Literal["qmix", "sum"]),
        "model.mixer_size": Key(32, Count),
    }
    config_defaults: ClassVar = {
        "max_env_step": 500_000,
        "model": {"hidden": [128, 128], "activation": "relu"},
        "collect": {"n_sample": 64},
        "learn": {"batch_size": 128, "updates": 4, "learning_rate": 5e-4, "max_grad_norm": 10.0, "target_update": 2000},
        "replay": {"nstep": 3},
    }
    config_by_spaces: ClassVar = {"memory": {"learn": {"batch_size": 512, "sequence_length": 16}}}
    config_presets: ClassVar = _PRESETS

    def add_to_model(self, model: nn.Module) -> None:
        if self.cfg.model.mixer == "qmix" and not hasattr(model, "mixer"):
            size = self.cfg.model.mixer_size
            model.mixer = Mixer(*self.state_encoder([2 * size]), len(self.spaces.members), size)

    def loss(self, batch: Tree, progress: Tensor) -> Measured:
        target_model = self.stock_target.model
        with torch.no_grad():
            next_q = self.forward(batch, "next_", target_model)["q"]
            best = (self.forward(batch, "next_")["q"] if self.cfg.learn.double_q else next_q).argmax(-1)
            target = self.bootstrapped(batch, self._mixed(target_model, next_q, best, batch["next_obs"]))
        q = self._mixed(self.model, self.forward(batch)["q"], batch["action"], batch["obs"])
        return q_loss(F.smooth_l1_loss, [q], target, batch.get("importance"))

    def _mixed(self, model: Any, q: Tensor, action: Tensor, obs: Tree) -> Tensor:
        """The team's value `[B]` of `action [B, agents]`. An agent that is not in the episode adds nothing."""
        values: Tensor = q.gather(2, action[..., None])[..., 0] * obs["is_present"][..., 0]
        if self.cfg.model.mixer == "sum":
            return values.sum(1)
        mixed: Tensor = model.mixer(values, {"team_state": obs["team_state"][:, 0]})
        return mixed
