"""Writes the kernels' instructions. They point into tensors, which the program keeps alive."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_like.capture.library import Library
from ding_like.capture.trace import address, tensors_in

Value = Tensor | float
Rules = dict[str, Callable[..., object]]
_TYPES = {torch.float32: 0, torch.bool: 1, torch.int64: 2, torch.uint8: 3}
_LOOPS, _SHORT, _FEW_ROWS, _FEW_COLUMNS = 3, 16, 24, 6
_LONG_SUM, _BLOCK = 8192, 512
_NO_TABLE = torch.empty(0, dtype=torch.int64, device="cpu")


class Unsupported(Exception):
    """The kernels cannot run this operation, so it is left to torch."""


class _Operand(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("type", ctypes.c_int64), ("step", ctypes.c_int64 * _LOOPS)]


class _Instruction(ctypes.Structure):
    _fields_ = [
        ("code", ctypes.c_int64),
        ("operands", ctypes.c_int64),
        ("shape", ctypes.c_int64 * _LOOPS),
        ("number", ctypes.c_double * 3),
        ("at", _Operand * 7),
    ]


class Step(NamedTuple):
    instruction: _Instruction
    tensors: list[Tensor]
    """Its operands, the output first."""
    is_elementwise: bool


class Matrix(NamedTuple):
    """A tensor as a matrix. Its first `row_dims` dimensions count the rows, and the others the columns."""

    tensor: Tensor
    row_dims: int


class Program:
    """A list of kernel instructions. `map` and `reduce` return the tensor that they will fill: `out`, or a new one."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.steps: list[Step] = []
        self._transposed: dict[int, dict[object, Tensor]] = {}
        """By address and layout, the right factors that are unchanged since a product read them, or their copies."""

    def finished(self) -> "Program":
        self._code = (_Instruction * len(self.steps))(*(step.instruction for step in self.steps))
        self._arguments = ctypes.addressof(self._code), len(self._code)
        return self

    def __call__(self) -> None:
        if self._library.run(*self._arguments, self._library.threads):
            raise IndexError("an index of gather, scatter_add or index_select is out of bounds")

    def cut_back(self, length: int) -> None:
        del self.steps[length:]
        self._transposed.clear()

    def map(self, name: str, *inputs: Value, out: Tensor | None = None) -> Tensor:
        tensors = [_tensor(value) for value in inputs]
        if out is None:
            shape = np.broadcast_shapes(*(it.shape for it in tensors))
            whole = next((it for it in tensors if it.shape == shape), None)  # its order of dimensions is kept
            out = scratch(*shape) if whole is None else torch.zeros_like(whole, dtype=torch.float32)
        # The kernels may write any element before they read another.
        given = [self.map("copy", it) if _overlaps(it, out) else it for it in tensors]
        self._map(name, [out, *(it if it.shape == out.shape else it.expand_as(out) for it in given)])
        return out

    def reduce(self, name: str, x: Tensor, dims: Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
        """Reduce `x` by "add" or "max" over `dims`, by default all. A new result keeps those dimensions with size 1."""
        folded = {dim % max(x.dim(), 1) for dim in dims or range(x.dim())}
        shape = [1 if dim in folded else size for dim, size in enumerate(x.shape)]
        out = scratch(*shape) if out is None else out
        if out.dtype != torch.float32:
            raise Unsupported
        while name == "add" and x.numel() // out.numel() > _LONG_SUM:
            order = sorted(range(x.dim()), key=x.stride, reverse=True)  # as in memory, so that its loops merge
            inner = max(place for place, dim in enumerate(order) if dim in folded and x.shape[dim] > 1)
            x = self._partly_summed(x.permute(order), inner).permute(np.argsort(order).tolist())
        spread = self.map("copy", 0.0 if name == "add" else -math.inf, out=out).view(shape).expand_as(x)
        sizes, steps = _loops([spread, x])
        if steps[0][-1]:
            self._add(name, [spread, spread, x], sizes, [steps[0], *steps])
        else:
            self._add("total" if name == "add" else "greatest", [spread, x], sizes, steps)
        return out

    def by_index(self, name: str, out: Tensor, source: Tensor, dim: int, index: Tensor) -> None:
        """Add a "gather" or a "scatter_add" that writes into `out`."""
        if (out.dtype, source.dtype, index.dtype) != (torch.float32, torch.float32, torch.int64):
            raise Unsupported
        if not out.dim() == source.dim() == index.dim() > 0:
            raise Unsupported
        indexed = source if name == "gather" else out
        strides = [0 if place == dim % index.dim() else stride for place, stride in enumerate(indexed.stride())]
        views = [it.as_strided(index.shape, strides if it is indexed else it.stride()) for it in (out, source)]
        self._add(name, [*views, index], *_loops([*views, index]), (indexed.shape[dim], 4 * indexed.stride(dim)))

    def product(self, left: Tensor | Matrix, right: Tensor, start: Tensor | None, out: Tensor) -> None:
        """`out = start + left @ right`."""
        rows, columns = out.shape
        if columns <= _FEW_COLUMNS and rows > _FEW_ROWS and isinstance(left, Tensor):  # vectors lie along a row
            turned = scratch(columns, rows)
            self._product(columns, [turned, scratch(rows).expand_as(turned), right.T, left.T], [_NO_TABLE] * 3)
            self.map("add", turned.T, 0 if start is None else start, out=out)
            return
        start = (scratch(columns) if start is None else start).expand(rows, columns)
        if columns > 1 and not out.stride(1) == start.stride(1) == 1:
            raise Unsupported
        tables = [_NO_TABLE] * 3
        if isinstance(left, Matrix):
            left, split = left
            tables[:2] = _offsets(left, range(split)), _offsets(left, range(split, left.dim()))
        self._product(rows, [out, start, left, self._for_few_rows(right) if rows <= _FEW_ROWS else right], tables)

    def add_product(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """Add `left @ right` to `out [B, ..., N]`, whose dense rows may overlap within each of the `B`."""
        tables = [_NO_TABLE, _NO_TABLE, _offsets(out, range(out.dim() - 1))]
        self._product(len(left), [out, out, left, right], tables, group=len(left) // len(out))

    def adam(self, arrays: Sequence[Tensor], scalars: Sequence[Value], numbers: Sequence[float]) -> None:
        """Add one Adam step.

        `arrays` are the weights, the gradient and both moments. `scalars` are the step count, the learning rate and the
        gradient's divisor. `numbers` are both betas and epsilon.
        """
        tensors = [*arrays, *map(_tensor, scalars)]
        if not all(it.is_contiguous() and it.dtype == torch.float32 for it in tensors):
            raise Unsupported
        steps = [(0, 0, 4)] * len(arrays) + [()] * len(scalars)
        self._add("adam", tensors, (1, 1, arrays[0].numel()), steps, numbers)
        self._transposed.clear()

    def _map(self, name: str, tensors: list[Tensor]) -> None:
        try:
            self._add(name, tensors, *_loops(tensors), is_elementwise=True)
        except _TooManyLoops:
            size, dim = min((size, dim) for dim, size in enumerate(tensors[0].shape) if size > 1)
            if size > 64:
                raise
            for part in zip(*(it.unbind(dim) for it in tensors), strict=True):
                self._map(name, list(part))

    def _partly_summed(self, x: Tensor, dim: int) -> Tensor:
        """A shorter tensor with the same sum over `dim`. One long float32 sum would lose its small terms."""
        blocks, rest = divmod(x.shape[dim], _BLOCK)
        if not blocks:
            return self.reduce("add", x, [dim])
        sums = scratch(*x.shape[:dim], blocks + bool(rest), *x.shape[dim + 1 :])
        whole = x.narrow(dim, 0, blocks * _BLOCK).unflatten(dim, (blocks, _BLOCK))
        self.reduce("add", whole, [dim + 1], sums.narrow(dim, 0, blocks))
        if rest:
            self.reduce("add", x.narrow(dim, blocks * _BLOCK, rest), [dim], sums.narrow(dim, blocks, 1))
        return sums

    def _for_few_rows(self, right: Tensor) -> Tensor:
        """A product transposes such a factor as it goes. A recurrent layer's, which comes again, is transposed once."""
        if right.stride(1) == 1:
            return right
        known, layout = self._transposed.setdefault(address(right), {}), layout_of(right)
        if layout not in known:
            known[layout] = right
        elif known[layout].stride(1) != 1:
            known[layout] = self.map("copy", right, out=scratch(*right.shape))
        return known[layout]

    def _product(self, rows: int, matrices: list[Tensor], tables: list[Tensor], group: int = 0) -> None:
        if any(it.dtype != torch.float32 for it in matrices):
            raise Unsupported
        steps = [[4 * stride for stride in it.stride()[:2]] for it in matrices] + [[]] * len(tables)
        self._add("product", matrices + tables, (rows, *reversed(matrices[-1].shape)), steps, [group])

    def _add(
        self,
        name: str,
        tensors: list[Tensor],
        sizes: Any,
        steps: Any,
        numbers: Sequence[float] = (),
        is_elementwise: bool = False,
    ) -> None:
        instruction = _Instruction(self._library.codes[name], len(tensors), tuple(sizes), tuple(numbers))
        for place, (tensor, own) in enumerate(zip(tensors, steps, strict=True)):
            if not tensor.is_cpu or tensor.dtype not in _TYPES:
                raise Unsupported
            instruction.at[place] = _Operand(tensor.data_ptr(), _TYPES[tensor.dtype], tuple(own))
        self.steps.append(Step(instruction, tensors, is_elementwise))
        self._transposed.pop(address(tensors[0]), None)


class _TooManyLoops(Unsupported):
    pass


def scratch(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def wanted_outputs(outputs: Tensor | list[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    """A backward operation's outputs, with None for each that its `mask` leaves out."""
    if len(given := tensors_in(outputs)) != sum(mask):
        raise Unsupported
    return [given.pop(0) if is_wanted else None for is_wanted in mask]


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor | float | int):
        raise Unsupported
    return value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float32, device="cpu")


def layout_of(it: Tensor) -> tuple[object, ...]:
    return it.dtype, it.shape, it.stride(), it.storage_offset()


def _overlaps(source: Tensor, out: Tensor) -> bool:
    """Whether `source` may have an element of `out` at another index."""
    return address(source) == address(out) and layout_of(source) != layout_of(out)


def _offsets(tensor: Tensor, dims: range) -> Tensor:
    """The byte offset of each index into these dimensions, in order."""
    grids = np.ix_(*(np.arange(tensor.shape[dim], dtype=np.int64) * 4 * tensor.stride(dim) for dim in dims))
    return torch.from_numpy(np.ravel(sum(grids)))


def _loops(tensors: list[Tensor]) -> tuple[list[int], list[list[int]]]:
    """Return the sizes of three nested loops over tensors of one shape, and each tensor's byte strides in them."""
    strides = zip(*([stride * it.element_size() for stride in it.stride()] for it in tensors), strict=True)
    dims = [(size, steps) for size, steps in zip(tensors[0].shape, strides, strict=True) if size != 1]
    if len(dims) > 1:  # in the order of the first tensor that has all of them in its memory
        leader = min(range(len(tensors)), key=lambda place: sum(not steps[place] for _, steps in dims))
        dims.sort(key=lambda dim: -dim[1][leader])
    loops: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in dims:
        if loops and loops[-1][1] == tuple(step * size for step in steps):  # contiguous, so merge the two loops
            loops[-1] = loops[-1][0] * size, steps
        else:
            loops.append((size, steps))
    if len(loops) > _LOOPS:
        raise _TooManyLoops
    if loops and loops[-1][0] < _SHORT:  # a short innermost loop is slow, so put the longest there
        loops.sort(key=lambda loop: loop[0])
    loops = [(1, (0,) * len(tensors))] * (_LOOPS - len(loops)) + loops
    return [size for size, _ in loops], [list(own) for own in zip(*(steps for _, steps in loops), strict=True)]
