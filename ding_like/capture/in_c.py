"""Translates the commonest torch operations into instructions for kernels.c. Results differ from torch's by rounding.

Each rule takes the program, the operation's output, and then the operation's own arguments.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ding_like.capture.program import Program, Unsupported, Value
from ding_like.capture.trace import Operation, tensors_in

Dims = Sequence[int] | None
_MEAN = 1
"""torch's code for `reduction="mean"` in a loss."""
_FOR_THREADS = 2**16
"""With several threads, tensors of at least this many elements are left to torch, which can use all the threads."""
_WITH_INDICES = ("gather", "scatter_add", "argmax")
"""Only these operations may take int64 tensors. Others would lose bits, since the kernels compute in float32."""


def translate(operation: Operation, program: Program) -> bool:
    """Add the operation to the program and return True, or return False if no rule covers it."""
    name, outputs = operation.name.strip("_"), operation.outputs
    kwargs = {key: value for key, value in operation.kwargs.items() if key != "out"}
    tensors = [*tensors_in((operation.args, tuple(kwargs.values()))), *outputs]
    types = (torch.float32, torch.bool, *[torch.int64] * (name in _WITH_INDICES))
    most = _FOR_THREADS if torch.get_num_threads() > 1 else math.inf
    if name not in _RULES or not all(it.dtype in types and not it.is_neg() and 0 < it.numel() < most for it in tensors):
        return False
    arguments = program, outputs[0] if len(outputs) == 1 else outputs, *operation.args
    try:
        _signature(_RULES[name]).bind(*arguments, **kwargs)
    except TypeError:  # the rule does not cover this overload
        return False
    length = len(program.steps)
    try:
        _RULES[name](*arguments, **kwargs)
    except Unsupported:
        del program.steps[length:]
    return len(program.steps) > length


_signature = cache(inspect.signature)


def _direct(name: str, p: Program, out: Tensor, *inputs: Value) -> None:
    p.map(name, *inputs, out=out)


def _add(sign: int, p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    if alpha == 1:
        p.map("add" if sign > 0 else "sub", a, b, out=out)
    else:
        p.map("add_product", a, b, sign * alpha, out=out)


def _addcmul(p: Program, out: Tensor, start: Tensor, a: Tensor, b: Tensor) -> None:
    p.map("add_product", start, a, b, out=out)


def _clamp(p: Program, out: Tensor | None, x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if min is not None:
        x = p.map("max", x, min, out=out if max is None else None)
    return x if max is None else p.map("min", x, max, out=out)


def _pow(p: Program, out: Tensor, x: Value, exponent: Value) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        raise Unsupported
    p.map("mul", x, x if exponent == 2 else 1, out=out)


def _mean(p: Program, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    p.map("div", p.reduce("add", x, dim, out), x.numel() // out.numel(), out=out)


def _std_mean(p: Program, outputs: list[Tensor], x: Tensor) -> None:
    std, mean = outputs
    _mean(p, mean, x)
    gap = p.map("sub", x, mean)
    p.map("sqrt", p.map("div", p.reduce("add", p.map("mul", gap, gap), out=std), x.numel() - 1), out=std)


def _argmax(p: Program, out: Tensor, x: Tensor, dim: int | None, keepdim: bool = False) -> None:
    if dim is None or x.dtype != torch.float32 or not x.dim() or x.shape[dim] > 2**24:
        raise Unsupported
    x = x.movedim(dim, -1)
    # The indices are negated so that `max` picks the first of equal values. A NaN counts as the greatest value.
    places, is_best = -torch.arange(x.shape[-1], dtype=torch.float32), p.map("eq", x, p.reduce("max", x, [-1]))
    first = p.reduce("max", p.map("where", p.map("add", is_best, p.map("ne", x, x)), places, -math.inf), [-1])
    p.map("abs", first.view(out.shape), out=out)


def _log_softmax(p: Program, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    shifted = p.map("sub", x, p.reduce("max", x, [dim]))
    p.map("sub", shifted, p.map("log", p.reduce("add", p.map("exp", shifted), [dim])), out=out)


def _log_softmax_backward(p: Program, out: Tensor, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> None:
    p.map("sub", grad, p.map("mul", p.map("exp", result), p.reduce("add", grad, [dim])), out=out)


def _mse(p: Program, out: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN) -> None:
    gap = _gap(p, x, target, reduction)
    _mean(p, out, p.map("mul", gap, gap))


def _mse_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> None:
    p.map("mul", _gap(p, x, target, reduction), p.map("mul", grad, 2 / x.numel()), out=out)


def _smooth_l1(p: Program, out: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> None:
    gap = _gap(p, x, target, reduction, beta)
    near = _clamp(p, None, gap, -beta, beta)
    _mean(p, out, p.map("mul", p.map("div", near, beta), p.map("add_product", gap, near, -0.5)))


def _smooth_l1_backward(
    p: Program, out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> None:
    near = _clamp(p, None, _gap(p, x, target, reduction, beta), -beta, beta)
    p.map("mul", near, p.map("div", grad, beta * x.numel()), out=out)


def _gap(p: Program, x: Tensor, target: Tensor, reduction: int, beta: float = 1) -> Tensor:
    if reduction != _MEAN or x.shape != target.shape or not beta:
        raise Unsupported
    return p.map("sub", x, target)


def _cat(p: Program, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    for part, place in zip(parts, out.split([part.shape[dim] for part in parts], dim), strict=True):
        p.map("copy", part, out=place)


def _scatter_add(p: Program, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    p.by_index("scatter_add", p.map("copy", x, out=out), source, dim, index)


def _adam(p: Program, _: object, *lists: list[Tensor], lr: Value, grad_scale: Value | None = None, **rest: Any) -> None:
    numbers = [rest.pop(name) for name in ("beta1", "beta2", "eps")]
    if any(rest.values()) or list(map(len, lists)) != [1, 1, 1, 1, 0, 1]:
        raise Unsupported
    *arrays, steps = tensors_in(lists)
    p.adam(arrays, [steps, lr, 1 if grad_scale is None else grad_scale], numbers)


_SAME_NAME = "mul div abs sqrt log exp tanh sigmoid relu eq ne lt le where tanh_backward sigmoid_backward"
_RULES: dict[str, Callable[..., object]] = {
    **{name: partial(_direct, name) for name in [*_SAME_NAME.split(), "threshold_backward"]},
    "maximum": partial(_direct, "max"),
    "minimum": partial(_direct, "min"),
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda p, out, a, b, alpha=1: _add(-1, p, out, b, a, alpha),
    "neg": lambda p, out, x: p.map("mul", x, -1, out=out),
    "gt": lambda p, out, a, b: p.map("lt", b, a, out=out),
    "ge": lambda p, out, a, b: p.map("le", b, a, out=out),
    "logical_and": lambda p, out, a, b: p.map("where", a, p.map("ne", b, 0), 0, out=out),
    "bitwise_or": partial(_direct, "max"),
    "bitwise_not": lambda p, out, x: p.map("eq", x, 0, out=out),
    "masked_fill": lambda p, out, x, mask, value: p.map("where", mask, value, x, out=out),
    "lerp": lambda p, out, start, end, weight: p.map("add_product", start, p.map("sub", end, start), weight, out=out),
    "addcmul": _addcmul,
    "clamp": _clamp,
    "pow": _pow,
    "clone": lambda p, out, x, memory_format=None: p.map("copy", x, out=out),
    "to_copy": lambda p, out, x, **options: p.map("copy", x, out=out),
    "copy": lambda p, out, target, x, non_blocking=False: p.map("copy", x, out=out),
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [part.unsqueeze(dim) for part in parts], dim),
    "sum": lambda p, out, x, dim=None, keepdim=False: p.reduce("add", x, dim, out),
    "amax": lambda p, out, x, dim=None, keepdim=False: p.reduce("max", x, dim, out),
    "mean": _mean,
    "std_mean": _std_mean,
    "argmax": _argmax,
    "linalg_vector_norm": lambda p, out, x: p.map("sqrt", p.reduce("add", p.map("mul", x, x), out=out), out=out),
    "log_softmax": _log_softmax,
    "log_softmax_backward_data": _log_softmax_backward,
    "mse_loss": _mse,
    "mse_loss_backward": _mse_backward,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "gather": lambda p, out, x, dim, index: p.by_index("gather", out, x, dim, index),
    "scatter_add": _scatter_add,
    "mm": lambda p, out, left, right: p.product(left, right, None, out),
    "addmm": lambda p, out, start, left, right: p.product(left, right, start, out),
    "fused_adam": _adam,
}
