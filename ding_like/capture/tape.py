"""Replays a trace on the CPU, in the memory that the traced call used.

A tape is the CPU's counterpart of a CUDA graph. Modules, autograd, views and allocations take most of a small network's
time, and cost nothing on replay. Python is not run again, so whatever changes between calls must be in a tensor that is
written in place.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ding_like.capture.in_torch import Call, in_torch
from ding_like.capture.library import Library
from ding_like.capture.program import Program
from ding_like.capture.reuse import reuse_memory
from ding_like.capture.rules import translate
from ding_like.capture.trace import Operation, Trace, address, tensors_in

_LARGE = 2**17


class Tape:
    def __init__(self, trace: Trace, results: Sequence[Tensor], library: Library | None) -> None:
        """Without a `library`, torch runs every operation, and the results equal the eager call's bit for bit."""
        needed = _without_constants(_needed(trace.operations, set(map(address, results))))
        self.reads = set(map(address, results)).union(*(operation.reads for operation in needed))
        """The addresses of the memory that the results depend on."""
        self.left_to_torch: list[str] = []
        self.leaves_much_to_torch = False
        """Whether torch's threads would pay. They spin, which is slow on a busy machine."""
        older = self.reads.difference(*(operation.creates for operation in needed))
        fixed = older | set(map(address, results)) | trace.still_held()
        parts: list[Program | Call] = []
        program = library and Program(library)
        for operation in needed:
            if not (program and translate(operation, program)):
                if library and program and program.steps:
                    parts.append(program)
                    program = Program(library)
                parts.append(in_torch(operation))
                self.left_to_torch.append(operation.name)
                self.leaves_much_to_torch |= _is_much_work(operation)
                fixed |= operation.reads | operation.creates
        if program and program.steps:
            parts.append(program)
        reuse_memory([step for part in parts if isinstance(part, Program) for step in part.steps], fixed)
        self._programs, self._operations = [it for it in parts if isinstance(it, Program)], needed
        self._calls = [part.finished() if isinstance(part, Program) else part for part in parts]

    def move(self, memory: Mapping[int, torch.UntypedStorage]) -> None:
        """From now on use other blocks of memory, each in place of the one of equal size that has this address."""
        moved = {then: now for then, now in memory.items() if then != now.data_ptr()}
        views = [it for op in self._operations for it in tensors_in((op.args, [*op.kwargs.values()], op.outputs))]
        for program in self._programs:
            for step in program.steps:
                for operand, tensor in zip(step.instruction.at, step.tensors, strict=False):
                    if address(tensor) in moved:
                        operand.data += moved[address(tensor)].data_ptr() - address(tensor)
                views += step.tensors
            program.finished()
        for view, block in [(it, moved[address(it)]) for it in views if address(it) in moved]:
            view.set_(block, view.storage_offset(), view.shape, view.stride())

    def replay(self) -> None:
        if len(self._calls) == 1 and not self.left_to_torch:
            self._calls[0]()
            return
        with torch.inference_mode():
            for call in self._calls:
                call()


def _is_much_work(operation: Operation) -> bool:
    """Integers and bytes are only moved."""
    return any(
        it.is_floating_point() and it.numel() >= _LARGE for it in tensors_in((operation.args, operation.outputs))
    )


def _needed(operations: Sequence[Operation], wanted: set[int]) -> list[Operation]:
    """Return the operations that contribute to `wanted`, change memory from before the call, or draw random numbers."""
    own = set().union(*(operation.creates for operation in operations))
    needed = []
    for operation in reversed(operations):
        if operation.is_random or operation.changes - own or wanted & (operation.creates | operation.changes):
            needed.append(operation)
            wanted |= operation.reads | operation.changes
    return needed[::-1]


def _without_constants(operations: Sequence[Operation]) -> list[Operation]:
    """Drop operations on constants whose results are never overwritten: those results are still in memory."""
    changed = set().union(*(operation.changes for operation in operations))
    constant: set[int] = set()
    varying = []
    for operation in operations:
        only_shape = operation.name in ("new_zeros", "new_ones", "ones_like", "zeros_like", "full_like")
        is_fixed = (only_shape or operation.reads <= constant) and not (operation.is_random or operation.changes)
        if is_fixed and not operation.creates & changed:
            constant |= operation.creates
        elif "empty" not in operation.name:
            varying.append(operation)
    return varying
