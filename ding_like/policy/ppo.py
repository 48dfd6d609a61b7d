"""Proximal policy optimisation (Schulman et al., 2017), for discrete and continuous actions."""

import copy
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config.schedule import scheduled
from ding_like.model.layers import Array
from ding_like.model.networks import ActorCritic
from ding_like.policy.base import Policy
from ding_like.tree import Tree

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class PPOPolicy(Policy):
    name = "ppo"
    adam_eps = 1e-5

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        space = self.spaces.action
        self._discrete = isinstance(space, Discrete)
        self._actions = int(space.n) if self._discrete else math.prod(space.shape)
        names = ["logits"] if self._discrete else ["mean", "log_std"]
        return {**dict.fromkeys(names, (self._actions,)), "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        for_actor, features = self.encoder_with_size(encoder, gain=math.sqrt(2))
        for_critic = None
        if not self.cfg.model.shared:
            for_critic, _ = self.encoder_with_size(copy.deepcopy(encoder), gain=math.sqrt(2))
        return ActorCritic(for_actor, for_critic, features, self._actions, continuous=not self._discrete)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        shape = (steps, self._actions)
        return rng.gumbel(size=shape) if self._discrete else rng.standard_normal(shape, np.float32)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        # `logp` is the acting policy's, so the ratio stays right when the collectors lag behind the learner.
        if self._discrete:
            logits = out["logits"]
            action = (logits + noise).argmax(-1)
            logp = logits[np.arange(len(action)), action] - np.logaddexp.reduce(logits, -1)
        else:
            action = out["mean"] + np.exp(out["log_std"]) * noise
            logp = -(0.5 * noise * noise + out["log_std"] + _HALF_LOG_2PI).sum(-1)
        return {"action": action, "logp": logp}

    def exploit(self, out: dict[str, Array]) -> Array:
        action: Array = out["logits"].argmax(-1) if self._discrete else out["mean"]
        return action

    def loss(self, batch: Tree, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        learn = self.cfg.learn
        out = self.model(batch["obs"])
        if self._discrete:
            logp, entropy = categorical(out["logits"], batch["action"])
        else:
            logp, entropy = gaussian(out["mean"], out["log_std"], batch["action"])

        adv = batch["adv"]
        if len(adv) > 1:
            std, mean = torch.std_mean(adv)
            adv = (adv - mean) / (std + 1e-8)
        log_ratio = logp - batch["logp"]
        ratio, clip = log_ratio.exp(), scheduled(learn.clip_ratio, progress)
        policy_loss = -torch.minimum(ratio * adv, ratio.clamp(1 - clip, 1 + clip) * adv).mean()
        value_loss = F.mse_loss(out["value"], batch["ret"])

        loss = torch.add(policy_loss, value_loss, alpha=learn.value_weight)
        if learn.entropy_weight:
            loss = loss - learn.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (ratio - log_ratio).mean() - 1,
        }


def categorical(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Each action's log-probability `[B]`, and the mean entropy, from `logits [B, A]` and `action [B]`."""
    log_p = logits.log_softmax(-1)
    # A model may rule an action out with -inf, and 0 * -inf is NaN.
    entropy = (log_p.exp() * log_p.clamp(min=-1e4)).sum() / -len(logits)
    return log_p.gather(-1, action.unsqueeze(-1)).squeeze(-1), entropy


def gaussian(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The same, from `mean` and `action [B, A]`, and `log_std [B, A]` or `[A]`."""
    z = (action - mean) * (-log_std).exp()
    normaliser = log_std.sum(-1) + mean.shape[-1] * _HALF_LOG_2PI
    return -0.5 * (z * z).sum(-1) - normaliser, normaliser.mean() + 0.5 * mean.shape[-1]
