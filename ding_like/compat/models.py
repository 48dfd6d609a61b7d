"""DI-engine's model templates, as settings of the stock networks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from gymnasium.spaces import Box, Dict
from torch import nn

from ding_like.compat.checking import valid
from ding_like.compat.notices import LOADING, OWN_NETWORK, notice, notice_difference
from ding_like.compat.own_modules import NativeModel
from ding_like.config.schema import Count, CountOrZero, Number
from ding_like.envs import Spaces
from ding_like.envs.spaces import choices_of
from ding_like.errors import ConfigError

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
_FOR_ACTIONS = {
    "discrete": "the policy type ppo, dqn or discrete_sac",
    "continuous": "the policy type ppo, sac or td3",
    "hybrid": "the policy type ppo",
}
_NATIVE_MODULE = "For another network, use the native algorithm with a module of your own: docs/models.md."


class Template(nn.Module):
    """Base class of DI-engine's model templates. `network` is built with the first middleware that has envs."""

    _instead = OWN_NETWORK
    """What to do for a network that the template cannot describe."""

    def __init__(self, obs_shape: Any, action_shape: Any, activation: object, others: Mapping[str, Any]) -> None:
        super().__init__()
        for name, value in others.items():
            if name in _NO_EFFECT:
                if value is not None:
                    notice(f"policy.model.{name}", _NO_EFFECT[name])
            elif name not in _ONLY or value != _ONLY[name]:
                raise ConfigError(f"{type(self).__name__} does not support {name}={value!r:.80}. {self._instead}")
        if type(activation) not in _ACTIVATIONS:
            raise ConfigError(f"policy.model.activation is nn.ReLU() or nn.Tanh(), not {activation!r}. {self._instead}")
        self.obs_shape, self.action_shape, self.action_space = obs_shape, action_shape, "discrete"
        self.settings: dict[str, Any] = {"activation": _ACTIVATIONS[type(activation)]}
        self.own: dict[str, nn.Module] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.refuse_own_parts()

    def refuse_own_parts(self) -> None:
        if added := [part for part in (*self._modules, *self._parameters) if part != "network"]:
            name = type(self).__name__
            raise ConfigError(f"{name} has a part of its own, {added[0]}, which nothing would call. {self._instead}")

    def check(self, spaces: Spaces) -> None:
        """Raise if the script's observation and action shapes differ from the env's."""
        kind = {Box: "continuous", Dict: "hybrid"}.get(type(spaces.action), "discrete")
        if self.action_space != kind:
            advice = "Set its action_space." if isinstance(self, VAC) else f"Use {_FOR_ACTIONS[kind]}."
            raise ConfigError(f"the model has {self.action_space} actions, but the env has {spaces.action}. {advice}")
        if not _is_shape_of(self.action_shape, spaces.action):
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

    def _set_q_layers(self, encoder: Sequence[int], head_size: int | None, head_layer_num: int) -> int:
        """Return the head's width, which by default is that of the encoder's last layer."""
        size = valid("policy.model.head_hidden_size", head_size or [64, *np.ravel(encoder)][-1], Count)
        head = _layers("head", size, head_layer_num)
        self._set_layers(encoder, head, head)
        return int(size)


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
        if others.get("sigma_type") == "fixed":
            raise ConfigError(
                "VAC does not support sigma_type='fixed'. Remove it to learn the deviation, which a large "
                "entropy_weight then widens. Or pass PPOPolicy an nn.Module of your own that returns a fixed sigma."
            )
        super().__init__(obs_shape, action_shape, activation, others)
        kinds = Literal["discrete", "continuous", "hybrid"]
        self.action_space = valid("policy.model.action_space", action_space, kinds)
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
        self._set_q_layers(encoder_hidden_size_list, head_hidden_size, head_layer_num)
        self.settings["dueling"] = dueling


class QRDQN(Template):
    """Quantiles of each action's return over an encoder."""

    _instead = _NATIVE_MODULE

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        head_hidden_size: int | None = None,
        head_layer_num: int = 1,
        num_quantiles: int = 32,
        activation: nn.Module | None = None,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        self._set_q_layers(encoder_hidden_size_list, head_hidden_size, head_layer_num)
        self.settings |= {"dueling": False, "quantiles": valid("policy.model.num_quantiles", num_quantiles, Count)}


class RainbowDQN(Template):
    """A noisy dueling head over an encoder. It rates `n_atom` returns from `v_min` to `v_max` for each action."""

    _instead = _NATIVE_MODULE

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        head_hidden_size: int | None = None,
        head_layer_num: int = 1,
        activation: nn.Module | None = None,
        *,
        v_min: float = -10,
        v_max: float = 10,
        n_atom: int = 51,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        self._set_q_layers(encoder_hidden_size_list, head_hidden_size, head_layer_num)
        if valid("policy.model.v_min", v_min, Number) >= valid("policy.model.v_max", v_max, Number):
            raise ConfigError(f"policy.model.v_min ({v_min}) must be below policy.model.v_max ({v_max})")
        self.atoms = {"v_min": v_min, "v_max": v_max, "n_atom": valid("policy.model.n_atom", n_atom, Count)}
        self.settings |= {"lowest_return": v_min, "highest_return": v_max, "atoms": n_atom, "sigma": 0.4}


class DRQN(Template):
    """Action values over an encoder and an LSTM or a GRU, for R2D2."""

    _instead = _NATIVE_MODULE

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        dueling: bool = True,
        head_hidden_size: int | None = None,
        head_layer_num: int = 1,
        lstm_type: str = "normal",
        activation: nn.Module | None = None,
        *,
        res_link: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(obs_shape, action_shape, activation, others)
        size = self._set_q_layers(encoder_hidden_size_list, head_hidden_size, head_layer_num)
        valid("policy.model.lstm_type", lstm_type, Literal["normal", "pytorch", "gru"])
        notice_difference(
            "DRQN",
            "the head gets the encoder's features beside the memory's, whatever res_link is"
            + (", and the LSTM has no layer norm." if lstm_type == "normal" else "."),
        )
        self.settings |= {"dueling": dueling, "rnn": "gru" if lstm_type == "gru" else "lstm", "rnn_size": size}


class DiscreteQAC(Template):
    """An actor and two critics that each rate all actions, for discrete SAC."""

    _instead = _NATIVE_MODULE

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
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
        _require_twins(twin_critic)
        actor = _layers("actor_head", actor_head_hidden_size, actor_head_layer_num, further=1)
        critic = _layers("critic_head", critic_head_hidden_size, critic_head_layer_num, further=1)
        self._set_layers(encoder_hidden_size_list, actor, critic)
        self.settings["shared"] = share_encoder


class ContinuousQAC(Template):
    """An actor and two critics of its actions, for SAC and TD3."""

    _instead = _NATIVE_MODULE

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
        _require_twins(twin_critic)
        self.action_space = "continuous"
        actor = _layers("actor_head", actor_head_hidden_size, actor_head_layer_num, further=1)
        critic = _layers("critic_head", critic_head_hidden_size, critic_head_layer_num, further=1)
        self._set_layers(encoder_hidden_size_list, actor, critic)
        self.settings["shared"] = share_encoder


TEMPLATES: dict[str, type[Template]] = {
    "ppo": VAC,
    "dqn": DQN,
    "qrdqn": QRDQN,
    "rainbow": RainbowDQN,
    "r2d2": DRQN,
    "sac": ContinuousQAC,
    "discrete_sac": DiscreteQAC,
    "td3": ContinuousQAC,
}


def network_of(model: nn.Module, algo: str) -> dict[str, nn.Module]:
    """The native policy's `model` or `encoder`."""
    template, name = TEMPLATES[algo], type(model).__name__
    if isinstance(model, Template):
        if not isinstance(model, template):
            raise ConfigError(f"the policy type {algo} takes a {template.__name__}, not a {name}")
        if any(callable(vars(part)[it]) for part in _below(type(model), template) for it in vars(part) if it[0] != "_"):
            raise ConfigError(f"{name} adds methods to {template.__name__}, which nothing would call. {model._instead}")
        model.refuse_own_parts()
        return model.own
    if algo not in ("ppo", "dqn"):
        raise ConfigError(f"the policy type {algo} takes a {template.__name__}, not a {name}. {_NATIVE_MODULE}")
    return {"model": NativeModel(model, algo)}


def _is_shape_of(action_shape: Any, space: Any) -> bool:
    if isinstance(space, Dict):
        parts = action_shape if isinstance(action_shape, Mapping) else {}
        return all(_is_shape_of(parts.get(f"{name}_shape"), part) for name, part in space.spaces.items())
    fitting = [list(space.shape), [math.prod(space.shape)]] if isinstance(space, Box) else [choices_of(space)]
    return np.ravel(action_shape).tolist() in fitting


def _require_twins(twin_critic: bool) -> None:
    if not twin_critic:
        raise ConfigError("policy.model.twin_critic is False, but SAC and TD3 always have two critics. Set it True.")


def _below(kind: type, template: type) -> Sequence[type]:
    return kind.__mro__[: kind.__mro__.index(template)]


def _layers(head: str, size: object, count: object, further: int = 0) -> list[int]:
    layers: list[int] = [valid(f"policy.model.{head}_hidden_size", size, Count)]
    return layers * int(valid(f"policy.model.{head}_layer_num", count, CountOrZero) + further)
