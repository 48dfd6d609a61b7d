"""DI-engine's model templates, as settings of the stock networks, and a bridge to a script's own module."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from ding_like.compat.checking import valid
from ding_like.compat.notices import LOADING, OWN_NETWORK, notice
from ding_like.config.schema import Count, CountOrZero
from ding_like.envs import Spaces
from ding_like.errors import ConfigError
from ding_like.policy import Policy
from ding_like.values.tree import map_leaves

_ACTIVATIONS: dict[object, str] = {type(None): "relu", nn.ReLU: "relu", nn.Tanh: "tanh"}
_ONLY = {
    "norm_type": None,
    "dropout": None,
    "init_bias": None,
    "impala_cnn_encoder": False,
    "noise": False,
    "sigma_type": "independent",
}
_NO_EFFECT = {
    "bound_type": "the mean action is not squashed. An env that scales its actions clips them.",
    "fixed_sigma_value": "the deviation is learned.",
}


class Template(nn.Module):
    """Base class of DI-engine's model templates. `network` is built with the first middleware that has envs."""

    def __init__(self, obs_shape: Any, action_shape: Any, activation: object, others: Mapping[str, Any]) -> None:
        super().__init__()
        for name, value in others.items():
            if name in _NO_EFFECT:
                if value is not None:
                    notice(f"policy.model.{name}", _NO_EFFECT[name])
            elif name not in _ONLY or value != _ONLY[name]:
                raise ConfigError(f"{type(self).__name__} does not support {name}={value!r:.80}. {OWN_NETWORK}")
        if type(activation) not in _ACTIVATIONS:
            raise ConfigError(f"policy.model.activation is nn.ReLU() or nn.Tanh(), not {activation!r}. {OWN_NETWORK}")
        self.obs_shape, self.action_shape, self.is_continuous = obs_shape, action_shape, False
        self.settings: dict[str, Any] = {"activation": _ACTIVATIONS[type(activation)]}
        self.own: dict[str, nn.Module] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.refuse_own_parts()

    def refuse_own_parts(self) -> None:
        if added := [part for part in (*self._modules, *self._parameters) if part != "network"]:
            name = type(self).__name__
            raise ConfigError(f"{name} has a part of its own, {added[0]}, which nothing would call. {OWN_NETWORK}")

    def check(self, spaces: Spaces) -> None:
        """Raise if the script's observation and action shapes differ from the env's."""
        if self.is_continuous != isinstance(spaces.action, Box):
            kind = "continuous" if self.is_continuous else "discrete"
            raise ConfigError(f"the model has {kind} actions, but the env has {spaces.action}. Set its action_space.")
        actions = list(spaces.choices) or [math.prod(spaces.action.shape)]
        if np.ravel(self.action_shape).tolist() not in (actions, list(spaces.action.shape) * self.is_continuous):
            raise ConfigError(f"policy.model.action_shape is {self.action_shape}, but the env has {spaces.action}")
        is_compared = isinstance(spaces.observation, Box) and not self.own
        if is_compared and np.prod(self.obs_shape) != math.prod(spaces.observation.shape):
            raise ConfigError(f"policy.model.obs_shape is {self.obs_shape}, but the env gives {spaces.observation}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(f"a {type(self).__name__} is called by the middleware alone. {LOADING}")

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Raise if the network is not built yet. Every access to the parameters goes through this method."""
        self._require_network("parameters")
        return super().named_modules(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._require_network("apply")
        return super().apply(fn)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._require_network("state_dict")
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._require_network("load_state_dict")
        return super().load_state_dict(*args, **kwargs)

    def _require_network(self, method: str) -> None:
        if not hasattr(self, "network"):
            raise ConfigError(
                f"a {type(self).__name__} gets its layers with StepCollector or interaction_evaluator, so call "
                f"{method}() after that. DI-engine's own checkpoints do not load. For a run's policy: {LOADING}"
            )

    def _set_layers(self, encoder: Sequence[int] | None, actor: list[int], critic: list[int]) -> None:
        hidden = valid("policy.model.encoder_hidden_size_list", encoder or [], list[Count])
        if hidden and np.size(self.obs_shape) == 3:
            notice("policy.model.encoder_hidden_size_list", "images get the stock CNN.")
            hidden = []
        self.settings |= {"hidden": hidden, "actor_hidden": actor, "critic_hidden": critic}


class VAC(Template):
    """An actor and a critic over an encoder, for PPO."""

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        action_space: str = "discrete",
        share_encoder: bool = True,
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        actor_head_hidden_size: int = 64,
        actor_head_layer_num: int = 1,
        critic_head_hidden_size: int = 64,
        critic_head_layer_num: int = 1,
        activation: nn.Module | None = None,
        *,
        encoder: nn.Module | None = None,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        kind = valid("policy.model.action_space", action_space, Literal["discrete", "continuous"])
        self.is_continuous = kind == "continuous"
        self.own = {} if encoder is None else {"encoder": NativeModel(encoder, "encoder")}
        actor = _layers("actor_head", actor_head_hidden_size, actor_head_layer_num)
        critic = _layers("critic_head", critic_head_hidden_size, critic_head_layer_num)
        self._set_layers(encoder_hidden_size_list if encoder is None else None, actor, critic)
        self.settings |= {"shared": share_encoder, "log_std": -0.5}


class DQN(Template):
    """Action values over an encoder."""

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        dueling: bool = True,
        head_hidden_size: int | None = None,
        head_layer_num: int = 1,
        activation: nn.Module | None = None,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        head = _layers("head", head_hidden_size or [64, *np.ravel(encoder_hidden_size_list)][-1], head_layer_num)
        self._set_layers(encoder_hidden_size_list, head, head)
        self.settings["dueling"] = dueling


class ContinuousQAC(Template):
    """An actor and two critics of its actions, for SAC and TD3."""

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        action_space: str = "regression",
        twin_critic: bool = True,
        actor_head_hidden_size: int = 64,
        actor_head_layer_num: int = 1,
        critic_head_hidden_size: int = 64,
        critic_head_layer_num: int = 1,
        activation: nn.Module | None = None,
        *,
        encoder_hidden_size_list: Sequence[int] | None = None,
        share_encoder: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        valid("policy.model.action_space", action_space, Literal["regression", "reparameterization"])
        if not twin_critic:
            raise ConfigError(
                "policy.model.twin_critic is False, but SAC and TD3 always have two critics. Set it True."
            )
        self.is_continuous = True
        actor = _layers("actor_head", actor_head_hidden_size, actor_head_layer_num, further=1)
        critic = _layers("critic_head", critic_head_hidden_size, critic_head_layer_num, further=1)
        self._set_layers(encoder_hidden_size_list, actor, critic)
        self.settings["shared"] = share_encoder


TEMPLATES: dict[str, type[Template]] = {"ppo": VAC, "dqn": DQN, "sac": ContinuousQAC, "td3": ContinuousQAC}


class NativeModel(nn.Module):
    """A DI-engine module with the native inputs and outputs, for `load_policy`. `kind` is ppo, dqn or encoder."""

    def __init__(self, module: nn.Module, kind: str) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"a model or encoder is an instance of nn.Module, not {module!r:.80}")
        self.module, self._kind = module, valid("kind", kind, Literal["ppo", "dqn", "encoder"])

    def forward(self, obs: Any) -> Any:
        obs = map_leaves(_as_collated, obs)
        if self._kind == "encoder":
            return self.module(obs)
        out = self.module(obs) if self._kind == "dqn" else self.module(obs, mode="compute_actor_critic")
        wanted = ["logit", *["value"] * (self._kind == "ppo")]
        if not isinstance(out, Mapping) or not all(name in out for name in wanted):
            raise ConfigError(f"{type(self.module).__name__} must return a dict with {' and '.join(wanted)}")
        if self._kind == "dqn":
            return {"q": out["logit"]}
        logit, value = out["logit"], out["value"].reshape(-1)
        if isinstance(logit, Mapping):
            return {"mean": logit["mu"], "log_std": logit["sigma"].log(), "value": value}
        return {"logits": logit if isinstance(logit, Tensor) else torch.cat(logit, -1), "value": value}


def _as_collated(leaf: Tensor) -> Tensor:
    """DI-engine gives its modules float32, and `[B]` in place of `[B, 1]`."""
    return (leaf.squeeze(1) if leaf.dim() == 2 and leaf.shape[1] == 1 else leaf).float()


def network_of(model: nn.Module, kind: type[Policy]) -> dict[str, nn.Module]:
    """The native policy's `model` or `encoder`."""
    algo, name = str(kind.name), type(model).__name__
    template = TEMPLATES[algo]
    if isinstance(model, Template):
        if not isinstance(model, template):
            raise ConfigError(f"{kind.__name__} takes a {template.__name__}, not a {name}")
        if any(callable(vars(part)[it]) for part in _below(type(model), template) for it in vars(part) if it[0] != "_"):
            raise ConfigError(f"{name} adds methods to {template.__name__}, which nothing would call. {OWN_NETWORK}")
        model.refuse_own_parts()
        return model.own
    if kind.has_q_critic:
        raise ConfigError(f"{kind.__name__} takes a ContinuousQAC. For a {name}, use the native one: docs/models.md.")
    return {"model": NativeModel(model, algo)}


def _below(kind: type, template: type) -> Sequence[type]:
    return kind.__mro__[: kind.__mro__.index(template)]


def _layers(head: str, size: object, count: object, further: int = 0) -> list[int]:
    layers: list[int] = [valid(f"policy.model.{head}_hidden_size", size, Count)]
    return layers * int(valid(f"policy.model.{head}_layer_num", count, CountOrZero) + further)
