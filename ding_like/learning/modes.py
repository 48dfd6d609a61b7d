"""A model's training and evaluation modes, as they matter to dropout, batch norm and the like."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn


@contextmanager
def evaluating(model: nn.Module, except_for: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Eval mode for a while. Parts that were in eval mode before, such as a frozen encoder, stay so."""
    spared = set(except_for)
    training = [module for module in model.modules() if module.training and module not in spared]
    for module in training:
        object.__setattr__(module, "training", False)
    try:
        yield
    finally:
        for module in training:
            object.__setattr__(module, "training", True)


@contextmanager
def as_when_acting(model: nn.Module) -> Iterator[None]:
    """Use eval mode for training. Recurrent layers only lose dropout, as cuDNN gives no gradients in eval mode."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    with evaluating(model, except_for=recurrent), ExitStack() as restore:
        for layer in recurrent:
            restore.callback(setattr, layer, "dropout", layer.dropout)
            layer.dropout = 0.0
        yield


def layers_with_statistics(model: nn.Module) -> list[nn.Module]:
    """Return the layers in training mode that have buffers, which they may update as batch norm does."""
    holders = {it for it in model.modules() if it.training and next(it.buffers(recurse=False), None) is not None}
    return [it for it in model.modules() if holders and it.training and not holders.isdisjoint(it.modules())]
