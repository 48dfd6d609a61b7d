"""Rules for matrix products, and for convolutions as products over an image's patches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_like.capture.program import Matrix, Program, Rules, Unsupported, scratch, wanted_outputs


class _Window(NamedTuple):
    """How a convolution moves over an image. Each field has the height's value and then the width's."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]

    def padded(self, p: Program, image: Tensor) -> Tensor:
        if not any(self.padding):
            return image
        p.map("copy", image, out=self.inside(whole := self.zeros_around(p, image)))
        return whole

    def zeros_around(self, p: Program, image: Tensor) -> Tensor:
        (rows, height, width, channels), (above, beside) = image.shape, self.padding
        return p.map("copy", 0, out=scratch(rows, height + 2 * above, width + 2 * beside, channels))

    def inside(self, padded: Tensor) -> Tensor:
        above, beside = self.padding
        return padded[:, above : -above or None, beside : -beside or None]

    def patches(self, padded: Tensor) -> Tensor:
        """`[B, H, W, C]` as `[B, H', W', size[0], size[1], C]`."""
        return padded.unfold(1, self.size[0], self.stride[0]).unfold(2, self.size[1], self.stride[1]).movedim(3, -1)


def _convolution(p: Program, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> None:
    window, x, weight, out = _window(weight, *settings), *map(_channels_last, (x, weight, out))
    right = _dense(p, weight.movedim(0, -1)).flatten(0, 2)
    result = out if out.is_contiguous() else scratch(*out.shape)
    p.product(Matrix(window.patches(window.padded(p, x)), 3), right, bias, result.flatten(0, 2))
    if result is not out:
        p.map("copy", result, out=out)


def _convolution_backward(
    p: Program, outputs: Tensor | list[Tensor], grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any
) -> None:
    *settings, mask = rest
    of_x, of_weight, of_bias = wanted_outputs(outputs, mask)
    window, x, weight = _window(weight, *settings), _channels_last(x), _channels_last(weight)
    grad = _dense(p, _channels_last(grad)).flatten(0, 2)
    if of_bias is not None:
        p.reduce("add", grad, [0], of_bias)
    if of_weight is not None:
        patches, result = window.patches(window.padded(p, x)), scratch(*weight.movedim(0, -1).shape)
        p.product(Matrix(patches.permute(3, 4, 5, 0, 1, 2), 3), grad, None, result.flatten(0, 2))
        p.map("copy", result.movedim(-1, 0), out=_channels_last(of_weight))
    if of_x is not None:
        of_x, weight = _channels_last(of_x), _dense(p, weight)
        is_direct = of_x.is_contiguous() and not any(window.padding)
        whole = p.map("copy", 0, out=of_x) if is_direct else window.zeros_around(p, of_x)
        for line, of_patches in zip(weight.unbind(1), window.patches(whole).unbind(3), strict=True):
            p.add_product(grad, line.flatten(1), of_patches.flatten(3))
        if not is_direct:
            p.map("copy", window.inside(whole), out=of_x)


def _window(
    weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], transposed: bool, _: Any, groups: int
) -> _Window:
    if transposed or groups != 1 or max(dilation) > 1 or weight.dim() not in (3, 4):
        raise Unsupported
    if weight.dim() == 3:
        return _Window((1, weight.shape[2]), (1, stride[0]), (0, padding[0]))
    return _Window(weight.shape[2:], (stride[0], stride[-1]), (padding[0], padding[-1]))


def _channels_last(x: Tensor) -> Tensor:
    """`[B, C, H, W]` as `[B, H, W, C]`. A sequence is an image of one line."""
    return (x if x.dim() == 4 else x.unsqueeze(2)).movedim(1, -1)


def _dense(p: Program, x: Tensor) -> Tensor:
    return x if x.is_contiguous() else p.map("copy", x, out=scratch(*x.shape))


def _bmm(p: Program, out: Tensor, left: Tensor, right: Tensor) -> None:
    if len(out) > 32:
        raise Unsupported
    for own_out, own_left, own_right in zip(*map(torch.unbind, (out, left, right)), strict=True):
        p.product(own_left, own_right, None, own_out)


RULES: Rules = {
    "mm": lambda p, out, left, right: p.product(left, right, None, out),
    "addmm": lambda p, out, start, left, right: p.product(left, right, start, out),
    "bmm": _bmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
