"""Rules for the squared and the Huber loss, as a mean or element by element."""

from functools import partial

from torch import Tensor

from ding_like.capture.program import Program, Rules, Unsupported
from ding_like.capture.rules.elementwise import clamp
from ding_like.capture.rules.reductions import mean

_NONE, _MEAN = 0, 1
"""torch's codes for a loss's `reduction`."""


def _mse(p: Program, out: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN) -> None:
    gap = _gap(p, x, target, reduction)
    _reduced_product(p, out, gap, gap, reduction)


def _mse_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> None:
    p.map("mul", _gap(p, x, target, reduction), p.map("mul", grad, 2 / _count(x, reduction)), out=out)


def _huber(
    has_slope_one: bool, p: Program, out: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN, bend: float = 1
) -> None:
    near = clamp(p, None, gap := _gap(p, x, target, reduction, bend), -bend, bend)
    slope = p.map("div", near, bend) if has_slope_one and bend != 1 else near
    _reduced_product(p, out, slope, p.map("add_product", gap, near, -0.5), reduction)


def _huber_backward(
    has_slope_one: bool, p: Program, out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int, bend: float
) -> None:
    near = clamp(p, None, _gap(p, x, target, reduction, bend), -bend, bend)
    p.map("mul", near, p.map("div", grad, _count(x, reduction) * (bend if has_slope_one else 1)), out=out)


def _gap(p: Program, x: Tensor, target: Tensor, reduction: int, bend: float = 1) -> Tensor:
    if reduction not in (_NONE, _MEAN) or x.shape != target.shape or not bend:
        raise Unsupported
    return p.map("sub", x, target)


def _reduced_product(p: Program, out: Tensor, a: Tensor, b: Tensor, reduction: int) -> None:
    mean(p, out, p.map("mul", a, b)) if reduction == _MEAN else p.map("mul", a, b, out=out)


def _count(x: Tensor, reduction: int) -> int:
    return x.numel() if reduction == _MEAN else 1


RULES: Rules = {
    "mse_loss": _mse,
    "mse_loss_backward": _mse_backward,
    "smooth_l1_loss": partial(_huber, True),
    "smooth_l1_loss_backward": partial(_huber_backward, True),
    "huber_loss": partial(_huber, False),
    "huber_loss_backward": partial(_huber_backward, False),
}
