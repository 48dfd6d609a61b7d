"""Batch renormalisation, and an MLP with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ding_like.model.layers import ACTIVATIONS, Mlp


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of `[B, F]`. For its first `warmup` batches it is plain batch norm."""

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, features: int, momentum: float = 0.01, eps: float = 1e-3, warmup: int = 100_000) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features))
        self._momentum, self._eps, self._warmup = momentum, eps, warmup
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        usual_std = (self.variance + self._eps).sqrt()
        if not self.training:
            factor = self.weight / usual_std
            return torch.addcmul(self.bias - self.mean * factor, x, factor)
        with torch.no_grad():
            mean = x.float().mean(0)
            centred = x - mean
            variance = centred.square().mean(0)
            std, is_warm = (variance + self._eps).sqrt(), self.batches >= self._warmup
            scale = torch.where(is_warm, (std / usual_std).clamp(1 / 3, 3), 1)
            shift = torch.where(is_warm, ((mean - self.mean) / usual_std).clamp(-5, 5), 0)
            self.mean.lerp_(mean, self._momentum)
            self.variance.lerp_(variance, self._momentum)
            self.batches.add_(1)
        affine = self.weight * scale, self.bias + self.weight * shift
        out: Tensor = _Standardised.apply(x, *affine, centred, std)  # type: ignore[no-untyped-call]
        return out


class RenormMlp(Mlp):
    """An MLP with batch renormalisation before each layer."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__(sizes, activation)
        self.norms = nn.ModuleList(map(BatchRenorm, sizes[:-1]))

    def forward(self, x: Tensor) -> Tensor:
        for norm, layer, activation in zip(self.norms, self.layers, self.activations, strict=True):
            x = ACTIVATIONS[activation](layer(norm(x))) if activation else layer(norm(x))
        return x


class _Standardised(torch.autograd.Function):
    """`centred / std * scale + shift`, where `x` gave `centred` and `std`. Autograd would take twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, centred: Tensor, std: Tensor) -> Tensor:
        ctx.save_for_backward(centred, std, factor := scale / std)
        return torch.addcmul(shift, centred, factor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centred, std, factor = ctx.saved_tensors
        of_shift, of_scale, share = grad.sum(0), (grad * centred).sum(0) / std, factor / -len(grad)
        of_x = torch.addcmul(of_shift * share, centred, of_scale * share / std).addcmul_(grad, factor)
        return of_x, of_scale, of_shift, None, None
