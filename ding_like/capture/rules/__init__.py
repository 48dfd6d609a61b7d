"""Translates the commonest torch operations into the kernels' instructions. Results differ from torch's by rounding.

Each rule takes the program, the operation's output or list of outputs, and then the operation's own arguments.
"""

import inspect
from functools import cache

import torch

from ding_like.capture.program import Program, Unsupported
from ding_like.capture.rules import elementwise, losses, moves, norms, products, reductions
from ding_like.capture.trace import Operation, tensors_in

RULES = {
    name: rule
    for part in (elementwise, losses, moves, norms, products, reductions)
    for name, rule in part.RULES.items()
}
_WITH_INDICES = ("gather", "scatter_add", "index_select", "index_add", "argmax")
"""Only these operations may take int64 tensors. Others would lose bits, since the kernels compute in float32."""
_signature = cache(inspect.signature)


def translate(operation: Operation, program: Program) -> bool:
    """Add the operation to the program and return True, or return False if no rule covers it."""
    name, outputs = operation.name.strip("_"), operation.outputs
    kwargs = {key: value for key, value in operation.kwargs.items() if key != "out"}
    if name not in RULES or not _has_plain_tensors(name, tensors_in((operation.args, [*kwargs.values()])), outputs):
        return False
    arguments = program, outputs[0] if len(outputs) == 1 else outputs, *operation.args
    try:
        _signature(RULES[name]).bind(*arguments, **kwargs)
    except TypeError:  # the rule does not cover this overload
        return False
    length = len(program.steps)
    try:
        RULES[name](*arguments, **kwargs)
    except Unsupported:
        program.cut_back(length)
    return len(program.steps) > length


def _has_plain_tensors(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    if name == "to_copy" and outputs[0].dtype == torch.float32:
        inputs = [it for it in inputs if it.dtype not in (torch.uint8, torch.int64)]
    types = (torch.float32, torch.bool, *[torch.int64] * (name in _WITH_INDICES))
    may_be_empty = "batch_norm" in name and inputs[0].numel()  # in eval mode it keeps no statistics of the batch
    return all(it.dtype in types and not it.is_neg() and (it.numel() or may_be_empty) for it in [*inputs, *outputs])
