"""Rules for sums, maxima and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ding_like.capture.program import Program, Rules, Unsupported

Dims = Sequence[int] | None


def mean(p: Program, out: Tensor | None, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    total = p.reduce("add", x, dim, out)
    return p.map("div", total, x.numel() // total.numel(), out=total)


def _std_mean(p: Program, outputs: list[Tensor], x: Tensor) -> None:
    std, centre = outputs
    gap = p.map("sub", x, mean(p, centre, x))
    p.map("sqrt", p.map("div", p.reduce("add", p.map("mul", gap, gap), out=std), x.numel() - 1), out=std)


def _argmax(p: Program, out: Tensor, x: Tensor, dim: int | None, keepdim: bool = False) -> None:
    if dim is None or x.dtype != torch.float32 or not x.dim() or x.shape[dim] > 2**24:
        raise Unsupported
    x = x.movedim(dim, -1)
    # The indices are negated so that `max` picks the first of equal values. A NaN counts as the greatest value.
    places, is_best = -torch.arange(x.shape[-1], dtype=torch.float32), p.map("eq", x, p.reduce("max", x, [-1]))
    first = p.reduce("max", p.map("where", p.map("add", is_best, p.map("ne", x, x)), places, -math.inf), [-1])
    p.map("abs", first.view(out.shape), out=out)


def _softmax(p: Program, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    powers = p.map("exp", p.map("sub", x, p.reduce("max", x, [dim])))
    p.map("div", powers, p.reduce("add", powers, [dim]), out=out)


def _softmax_backward(p: Program, out: Tensor, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> None:
    p.map("mul", result, p.map("sub", grad, p.reduce("add", p.map("mul", grad, result), [dim])), out=out)


def _log_softmax(p: Program, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    shifted = p.map("sub", x, p.reduce("max", x, [dim]))
    p.map("sub", shifted, p.map("log", p.reduce("add", p.map("exp", shifted), [dim])), out=out)


def _log_softmax_backward(p: Program, out: Tensor, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> None:
    p.map("sub", grad, p.map("mul", p.map("exp", result), p.reduce("add", grad, [dim])), out=out)


RULES: Rules = {
    "sum": lambda p, out, x, dim=None, keepdim=False: p.reduce("add", x, dim, out),
    "amax": lambda p, out, x, dim=None, keepdim=False: p.reduce("max", x, dim, out),
    "mean": mean,
    "std_mean": _std_mean,
    "argmax": _argmax,
    "linalg_vector_norm": lambda p, out, x: p.map("sqrt", p.reduce("add", p.map("mul", x, x), out=out), out=out),
    "softmax": _softmax,
    "softmax_backward_data": _softmax_backward,
    "log_softmax": _log_softmax,
    "log_softmax_backward_data": _log_softmax_backward,
}
