"""Rules for operations that only move numbers: copies, joins, slices' gradients and indexing."""

from typing import Any

from torch import Tensor

from ding_like.capture.program import Program, Rules, Unsupported


def _cat(p: Program, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    for part, place in zip(parts, out.split([part.shape[dim] for part in parts], dim), strict=True):
        p.map("copy", part, out=place)


def _zeros(p: Program, out: Tensor, *sizes: Any, **options: Any) -> Tensor:
    return p.map("copy", 0, out=out)


def _select_backward(p: Program, out: Tensor, grad: Tensor, sizes: list[int], dim: int, index: int) -> None:
    p.map("copy", grad, out=_zeros(p, out).select(dim, index))


def _slice_backward(p: Program, out: Tensor, grad: Tensor, sizes: list[int], dim: int, *bounds: int) -> None:
    p.map("copy", grad, out=_zeros(p, out).movedim(dim, -1)[..., slice(*bounds)].movedim(-1, dim))


def _scatter_add(p: Program, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    p.by_index("scatter_add", p.map("copy", x, out=out), source, dim, index)


def _along(dim: int, index: Tensor, like: Tensor) -> Tensor:
    """An index of whole slices, repeated for each of their elements."""
    if not like.dim() or like.numel() > 2**14:  # torch copies a slice at a time
        raise Unsupported
    return index.view(-1).expand_as(like.movedim(dim, -1)).movedim(-1, dim)


RULES: Rules = {
    "clone": lambda p, out, x, memory_format=None: p.map("copy", x, out=out),
    "to_copy": lambda p, out, x, **options: p.map("copy", x, out=out),
    "copy": lambda p, out, target, x, non_blocking=False: p.map("copy", x, out=out),
    **dict.fromkeys(["zero", "zeros", "new_zeros", "zeros_like"], _zeros),
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [part.unsqueeze(dim) for part in parts], dim),
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "gather": lambda p, out, x, dim, index: p.by_index("gather", out, x, dim, index),
    "scatter_add": _scatter_add,
    "index_select": lambda p, out, x, dim, index: p.by_index("gather", out, x, dim, _along(dim, index, out)),
    "index_add": lambda p, out, x, dim, index, source: _scatter_add(p, out, x, dim, _along(dim, index, source), source),
}
