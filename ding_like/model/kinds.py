"""Tells a stock network from a user's, for the shortcuts that only known modules get."""

from typing import TypeGuard

from torch import nn

from ding_like.model.encoders import Encoder, Flat, Image, OneHot, Rows
from ding_like.model.layers import Core, Dense, Mlp, Noisy
from ding_like.model.memory import RecurrentEncoder, WithMemory
from ding_like.model.mixer import Mixer
from ding_like.model.networks import ActorCritic, ActorWithQ, Critics, RecurrentActorCritic
from ding_like.model.q_networks import NoisyCategoricalNetwork, NoisyHead, QNetwork, QuantileNetwork
from ding_like.model.renorm import BatchRenorm, RenormMlp
from ding_like.model.scaler import ImageScaler, Scaler

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NETWORKS = (ActorCritic, QNetwork, QuantileNetwork, ActorWithQ)
_WITH_TWINS = (*_NETWORKS, Critics, Mlp, Encoder, Flat, Scaler, OneHot, Dense, Mixer, nn.ModuleList)
_RECURRENT = (RecurrentActorCritic, WithMemory, RecurrentEncoder, Core, nn.LSTMCell, nn.GRUCell)
_OTHERS = (
    NoisyCategoricalNetwork,
    NoisyHead,
    Noisy,
    RenormMlp,
    BatchRenorm,
    Image,
    ImageScaler,
    Rows,
    nn.Conv2d,
    nn.LSTM,
)


def has_twin(model: nn.Module) -> TypeGuard[ActorCritic | QNetwork | QuantileNetwork | ActorWithQ]:
    return type(model) in _NETWORKS and _made_of(model, _WITH_TWINS)


def is_stock(model: nn.Module) -> bool:
    return _made_of(model, (*_WITH_TWINS, *_RECURRENT, *_OTHERS))


def _made_of(model: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether every module is exactly one of `kinds`, and no module or parameter has a hook."""
    return not any(parameter._backward_hooks for parameter in model.parameters()) and all(
        type(part) in kinds and not any(getattr(part, hooks) for hooks in HOOKS) for part in model.modules()
    )
