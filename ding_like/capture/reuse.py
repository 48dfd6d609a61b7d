"""Lets a tape's intermediate results share memory, so that more of them stay in the processor's cache."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from ding_like.capture.program import Step, layout_of
from ding_like.capture.trace import address


def reuse_memory(steps: Sequence[Step], fixed: set[int]) -> None:
    """Point the instructions to shared memory. Blocks with an address in `fixed` stay where they are."""
    last_use = {address(tensor): step for step in steps for tensor in step.tensors}
    homes: dict[int, int] = {}
    staying, free = set(fixed), defaultdict[int, list[int]](list)
    for step in steps:
        out, *inputs = step.tensors
        staying.update(address(it) for it in inputs if address(it) not in homes)  # read before any write
        ending = {address(it): _size(it) for it in step.tensors if last_use[address(it)] is step}
        if address(out) not in staying and address(out) not in homes:
            spent = [it for it in ending if it in homes and ending[it] == _size(out) and _may_overwrite(step, it)]
            if spent:
                homes[address(out)] = homes[spent[0]]
                del ending[spent[0]]
            else:
                homes[address(out)] = free[_size(out)].pop() if free[_size(out)] else address(out)
        for operand, tensor in zip(step.instruction.at, step.tensors, strict=False):
            if address(tensor) in homes:
                operand.data += homes[address(tensor)] - address(tensor)
        for block in ending.keys() & homes.keys():
            free[ending[block]].append(homes[block])


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _may_overwrite(step: Step, block: int) -> bool:
    """True if the step reads each element of the block only to write the same place of its output."""
    out, *inputs = step.tensors
    return step.is_elementwise and all(layout_of(it) == layout_of(out) for it in inputs if address(it) == block)
