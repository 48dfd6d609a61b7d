"""Rules for layer norm and batch norm. They differ only in the dimensions that they standardise over."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ding_like.capture.program import Program, Rules, Unsupported, wanted_outputs
from ding_like.capture.rules.elementwise import lerp
from ding_like.capture.rules.reductions import mean


def _layer_norm(
    p: Program,
    outputs: list[Tensor],
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    out, centre, factor = outputs
    gap, variance = _moments(p, x, range(-len(shape), 0), centre)
    _affine(p, out, p.map("mul", gap, _inverse_std(p, variance, eps, factor)), weight, bias)


def _layer_norm_backward(
    p: Program,
    outputs: Tensor | list[Tensor],
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    centre: Tensor,
    factor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: list[bool],
) -> None:
    if x.dim() == len(shape):
        raise Unsupported
    of_x, *of_affine = wanted_outputs(outputs, mask)
    standard = p.map("mul", p.map("sub", x, centre), factor)
    _affine_backward(p, of_affine, grad, standard, range(x.dim() - len(shape)))
    if of_x is not None:
        inner = grad if weight is None else p.map("mul", grad, weight)
        p.map("mul", _through_moments(p, inner, standard, range(-len(shape), 0)), factor, out=of_x)


def _batch_norm(p: Program, outputs: list[Tensor], x: Tensor, *rest: Any) -> None:
    """`rest` is the weight, the bias, the running mean and variance, and then the three settings."""
    *vectors, is_training, momentum, eps = rest
    weight, bias, usual_mean, usual_variance = (_by_channel(it, x) for it in vectors)
    out, centre, factor = outputs[0], _by_channel(outputs[1], x), _by_channel(outputs[2], x)
    if is_training:
        gap, variance = _moments(p, x, _beside_channels(x), centre)
    else:
        gap, variance = p.map("sub", x, usual_mean), usual_variance
    _affine(p, out, p.map("mul", gap, _inverse_std(p, variance, eps, factor)), weight, bias)
    if is_training and usual_mean is not None:
        count = x.numel() // x.shape[1]
        for usual, new in (usual_mean, centre), (usual_variance, p.map("mul", variance, count / (count - 1))):
            lerp(p, usual, usual, new, momentum)


def _batch_norm_backward(p: Program, outputs: Tensor | list[Tensor], grad: Tensor, x: Tensor, *rest: Any) -> None:
    *vectors, is_training, eps, mask = rest
    weight, usual_mean, usual_variance, centre, factor = (_by_channel(it, x) for it in vectors)
    if not is_training:
        centre, factor = usual_mean, _inverse_std(p, usual_variance, eps, None)
    of_x, *of_affine = wanted_outputs(outputs, mask)
    standard = p.map("mul", p.map("sub", x, centre), factor)
    _affine_backward(p, of_affine, grad, standard, _beside_channels(x))
    if of_x is not None:
        inner = _through_moments(p, grad, standard, _beside_channels(x)) if is_training else grad
        p.map("mul", inner, factor if weight is None else p.map("mul", factor, weight), out=of_x)


def _moments(p: Program, x: Tensor, dims: Sequence[int], centre: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `centre` with the mean. Gives the distances from that, and the variance."""
    gap = p.map("sub", x, mean(p, centre, x, dims))
    return gap, mean(p, None, p.map("mul", gap, gap), dims)


def _through_moments(p: Program, grad: Tensor, standard: Tensor, dims: Sequence[int]) -> Tensor:
    """The gradient without the parts that would only move the mean and the variance."""
    along = p.map("mul", mean(p, None, p.map("mul", grad, standard), dims), -1)
    return p.map("add_product", p.map("sub", grad, mean(p, None, grad, dims)), standard, along)


def _inverse_std(p: Program, variance: Tensor, eps: float, out: Tensor | None) -> Tensor:
    return p.map("div", 1, p.map("sqrt", p.map("add", variance, eps)), out=out)


def _affine(p: Program, out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    p.map("add_product", 0 if bias is None else bias, x, 1 if weight is None else weight, out=out)


def _affine_backward(p: Program, outputs: list[Tensor | None], grad: Tensor, x: Tensor, dims: Sequence[int]) -> None:
    of_weight, of_bias = outputs
    if of_weight is not None:
        p.reduce("add", p.map("mul", grad, x), dims, of_weight)
    if of_bias is not None:
        p.reduce("add", grad, dims, of_bias)


def _by_channel(vector: Tensor | None, x: Tensor) -> Any:
    return vector.view(1, -1, *[1] * (x.dim() - 2)) if vector is not None and vector.numel() else None


def _beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


RULES: Rules = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
