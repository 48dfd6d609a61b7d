"""Writes instructions for kernels.c. They point into tensors, which the program keeps alive."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_like.capture.library import Library

Value = Tensor | float
_TYPES = {torch.float32: 0, torch.bool: 1, torch.int64: 2}
_LOOPS, _SHORT = 3, 16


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


class Program:
    """A list of kernel instructions. `map` and `reduce` return the tensor that they will fill: `out`, or a new one."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.steps: list[Step] = []

    def finished(self) -> "Program":
        self._code = (_Instruction * len(self.steps))(*(step.instruction for step in self.steps))
        self._arguments = ctypes.addressof(self._code), len(self._code)
        return self

    def __call__(self) -> None:
        if self._library.run(*self._arguments):
            raise IndexError("an index of gather or scatter_add is out of bounds")

    def map(self, name: str, *inputs: Value, out: Tensor | None = None) -> Tensor:
        tensors = [_tensor(value) for value in inputs]
        given = torch.broadcast_tensors(*tensors) if out is None else [tensor.expand_as(out) for tensor in tensors]
        out = scratch(*given[0].shape) if out is None else out
        self._loop(name, [out, *given])
        self.steps[-1] = self.steps[-1]._replace(is_elementwise=True)
        return out

    def reduce(self, name: str, x: Tensor, dims: Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
        """Reduce `x` by "add" or "max" over `dims`, by default all. A new result keeps those dimensions with size 1."""
        folded = {dim % max(x.dim(), 1) for dim in dims or range(x.dim())}
        shape = [1 if dim in folded else size for dim, size in enumerate(x.shape)]
        out = scratch(*shape) if out is None else out
        if out.dtype != torch.float32:
            raise Unsupported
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
        self._loop(name, [*views, index], (indexed.shape[dim], 4 * indexed.stride(dim)))

    def product(self, left: Tensor, right: Tensor, start: Tensor | None, out: Tensor) -> None:
        rows, columns = out.shape
        start = (scratch(columns) if start is None else start).expand(rows, columns)
        if columns > 1 and not out.stride(1) == start.stride(1) == 1:
            raise Unsupported
        tensors = [out, start, left, right]
        self._add("product", tensors, (rows, columns, left.shape[1]), [[4 * s for s in it.stride()] for it in tensors])

    def adam(self, arrays: Sequence[Tensor], scalars: Sequence[Value], numbers: Sequence[float]) -> None:
        """Add one Adam step.

        `arrays` are the weights, the gradient and both moments. `scalars` are the step count, the learning rate and the
        gradient's divisor. `numbers` are both betas and epsilon.
        """
        tensors = [*arrays, *map(_tensor, scalars)]
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise Unsupported
        self._add("adam", tensors, (arrays[0].numel(),), [()] * len(tensors), numbers)

    def _loop(self, name: str, tensors: list[Tensor], numbers: Sequence[float] = ()) -> None:
        self._add(name, tensors, *_loops(tensors), numbers)

    def _add(self, name: str, tensors: list[Tensor], sizes: Any, steps: Any, numbers: Sequence[float] = ()) -> None:
        instruction = _Instruction(self._library.codes[name], len(tensors), tuple(sizes), tuple(numbers))
        for place, (tensor, own) in enumerate(zip(tensors, steps, strict=True)):
            if not tensor.is_cpu or tensor.dtype not in ([torch.float32] if name in ("product", "adam") else _TYPES):
                raise Unsupported
            instruction.at[place] = _Operand(tensor.data_ptr(), _TYPES[tensor.dtype], tuple(own))
        self.steps.append(Step(instruction, tensors, is_elementwise=False))


def scratch(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor | float | int):
        raise Unsupported
    return value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float32, device="cpu")


def _loops(tensors: list[Tensor]) -> tuple[list[int], list[list[int]]]:
    """Return the sizes of three nested loops over tensors of one shape, and each tensor's byte strides in them."""
    strides = zip(*([stride * it.element_size() for stride in it.stride()] for it in tensors), strict=True)
    loops: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(tensors[0].shape, strides, strict=True):
        if loops and loops[-1][1] == tuple(step * size for step in steps):  # contiguous, so merge the two loops
            loops[-1] = loops[-1][0] * size, steps
        elif size != 1:
            loops.append((size, steps))
    if len(loops) > _LOOPS:
        raise Unsupported
    if loops and loops[-1][0] < _SHORT:  # a short innermost loop is slow, so put the longest there
        loops.sort(key=lambda loop: loop[0])
    loops = [(1, (0,) * len(tensors))] * (_LOOPS - len(loops)) + loops
    return [size for size, _ in loops], [list(own) for own in zip(*(steps for _, steps in loops), strict=True)]
