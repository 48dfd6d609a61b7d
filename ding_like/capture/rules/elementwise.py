"""Rules for arithmetic, comparisons and activations, with their gradients, and for Adam."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from ding_like.capture.program import Program, Rules, Unsupported, Value
from ding_like.capture.trace import tensors_in


def clamp(p: Program, out: Tensor | None, x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if min is not None:
        x = p.map("max", x, min, out=out if max is None else None)
    return x if max is None else p.map("min", x, max, out=out)


def _direct(name: str, p: Program, out: Tensor, *inputs: Value) -> None:
    p.map(name, *inputs, out=out)


def _add(sign: int, p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    if alpha == 1:
        p.map("add" if sign > 0 else "sub", a, b, out=out)
    else:
        p.map("add_product", a, b, sign * alpha, out=out)


def _pow(p: Program, out: Tensor, x: Value, exponent: Value) -> None:
    if not isinstance(exponent, Tensor) and exponent in (1, 2, 3):
        p.map("mul", p.map("mul", x, x) if exponent == 3 else x, 1 if exponent == 1 else x, out=out)
    elif out.numel() > 1024 or (not isinstance(exponent, Tensor) and abs(exponent) == 0.5):
        raise Unsupported  # torch's is vectorised, and takes a root for a half
    else:
        p.map("pow", x, exponent, out=out)


def lerp(p: Program, out: Tensor, start: Tensor, end: Tensor, weight: Value) -> None:
    """It goes from the nearer end, which is exact there."""
    gap = p.map("sub", end, start)
    if isinstance(weight, Tensor):
        is_late = p.map("le", 0.5, weight)
        p.map("add_product", p.map("where", is_late, end, start), gap, p.map("sub", weight, is_late), out=out)
    else:
        p.map("add_product", end if weight >= 0.5 else start, gap, weight - (weight >= 0.5), out=out)


def _softplus(p: Program, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    scaled = p.map("mul", x, beta)
    smooth = p.map("div", p.map("log1p", p.map("exp", scaled)), beta)
    p.map("where", p.map("lt", threshold, scaled), x, smooth, out=out)


def _softplus_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor, beta: float, threshold: float) -> None:
    scaled = p.map("mul", x, beta)
    p.map("mul", grad, p.map("where", p.map("lt", threshold, scaled), 1, p.map("sigmoid", scaled)), out=out)


def _sloped(p: Program, out: Tensor, value: Tensor, x: Tensor, slope: Value, is_result: bool = False) -> None:
    """`value`, times `slope` where `x` is not positive."""
    p.map("where", p.map("lt", 0, x), value, p.map("mul", value, slope), out=out)


def _elu(p: Program, out: Tensor, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> None:
    if (alpha, scale, input_scale) != (1, 1, 1):
        raise Unsupported
    p.map("where", p.map("lt", 0, x), x, p.map("expm1", x), out=out)


def _elu_backward(
    p: Program, out: Tensor, grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> None:
    if (alpha, scale, input_scale) != (1, 1, 1):
        raise Unsupported
    _sloped(p, out, grad, x, p.map("add", x, 1) if is_result else p.map("exp", x))


def _silu_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor) -> None:
    gate = p.map("sigmoid", x)
    p.map("mul", grad, p.map("add", gate, p.map("sigmoid_backward", x, gate)), out=out)


def _gelu_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor) -> None:
    density = p.map("exp", p.map("add_product", -math.log(2 * math.pi) / 2, x, p.map("mul", x, -0.5)))
    p.map("mul", grad, p.map("add_product", p.map("normal_cdf", x), x, density), out=out)


def _adam(p: Program, _: object, *lists: list[Tensor], lr: Value, grad_scale: Value | None = None, **rest: Any) -> None:
    numbers = [rest.pop(name) for name in ("beta1", "beta2", "eps")]
    if any(rest.values()) or list(map(len, lists)) != [1, 1, 1, 1, 0, 1]:
        raise Unsupported
    *arrays, steps = tensors_in(lists)
    p.adam(arrays, [steps, lr, 1 if grad_scale is None else grad_scale], numbers)


_SAME_NAME = "mul div abs floor sqrt log log1p exp expm1 tanh sigmoid relu eq ne lt le where"
_BACKWARDS = "tanh_backward sigmoid_backward threshold_backward"
RULES: Rules = {
    **{name: partial(_direct, name) for name in f"{_SAME_NAME} {_BACKWARDS}".split()},
    "maximum": partial(_direct, "max"),
    "minimum": partial(_direct, "min"),
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda p, out, a, b, alpha=1: _add(-1, p, out, b, a, alpha),
    "neg": lambda p, out, x: p.map("mul", x, -1, out=out),
    "reciprocal": lambda p, out, x: p.map("div", 1, x, out=out),
    "rsqrt": lambda p, out, x: p.map("div", 1, p.map("sqrt", x), out=out),
    "sgn": lambda p, out, x: p.map("sub", p.map("lt", 0, x), p.map("lt", x, 0), out=out),
    "gt": lambda p, out, a, b: p.map("lt", b, a, out=out),
    "ge": lambda p, out, a, b: p.map("le", b, a, out=out),
    "logical_and": lambda p, out, a, b: p.map("where", a, p.map("ne", b, 0), 0, out=out),
    "bitwise_or": partial(_direct, "max"),
    "bitwise_not": lambda p, out, x: p.map("eq", x, 0, out=out),
    "masked_fill": lambda p, out, x, mask, value: p.map("where", mask, value, x, out=out),
    "lerp": lerp,
    "addcmul": lambda p, out, start, a, b: p.map("add_product", start, a, b, out=out),
    "clamp": clamp,
    "pow": _pow,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "leaky_relu": lambda p, out, x, negative_slope=0.01: _sloped(p, out, x, x, negative_slope),
    "leaky_relu_backward": _sloped,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "silu": lambda p, out, x: p.map("mul", x, p.map("sigmoid", x), out=out),
    "silu_backward": _silu_backward,
    "gelu": lambda p, out, x: p.map("mul", x, p.map("normal_cdf", x), out=out),
    "gelu_backward": _gelu_backward,
    "fused_adam": _adam,
}
