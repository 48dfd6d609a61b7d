"""Proximal policy optimisation (Schulman et al., 2017), for every kind of action, with or without memory."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ding_like.config.schedule import scheduled
from ding_like.model.layers import Array
from ding_like.model.networks import ActorCritic, RecurrentActorCritic
from ding_like.policy.base import Policy
from ding_like.policy.distributions import distribution_for
from ding_like.tree import Tree


class PPOPolicy(Policy):
    name = "ppo"
    adam_eps = 1e-5

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        self._actions = distribution_for(self.spaces)
        return {**self._actions.outputs, "value": ()}

    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        model = self.cfg.model
        for_actor, features = self.encoder_with_size(encoder, gain=math.sqrt(2))
        for_critic = None if model.shared else self.encoder_with_size(copy.deepcopy(encoder), gain=math.sqrt(2))[0]
        parts = for_actor, for_critic, features, self._actions.size, None if self.spaces.choices else model.log_std
        return RecurrentActorCritic(*parts, model.rnn, model.rnn_size) if model.rnn else ActorCritic(*parts)

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        # `logp` is the acting policy's, so the ratio stays right when the collectors lag behind the learner.
        action, logp = self._actions.sample(out, noise)
        return {"action": action, "logp": logp}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self._actions.mode(out)

    def loss(self, batch: Tree, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        learn = self.cfg.learn
        out = self.forward(batch)
        logp, entropy = self._actions.score(out, batch["action"])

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
