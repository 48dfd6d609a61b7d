"""Turns any recorded operation into a torch call that writes into the recorded memory."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ding_like.capture.trace import Operation, tensors_in

Call = Callable[[], object]


def in_torch(operation: Operation) -> Call:
    op, args, kwargs, outputs = operation.op, operation.args, operation.kwargs, operation.outputs
    if not operation.creates:
        return partial(op._op, *args, **kwargs)
    # torch's Python bindings are the quickest to call, but backward kernels have none.
    name, homes = operation.name, (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg)  # type: ignore[attr-defined]
    function, out = next((getattr(home, name) for home in homes if hasattr(home, name)), None), "out"
    if name.endswith(("_backward", "_backward_data")) and hasattr(op.overloadpacket, "grad_input"):
        function, out = op.overloadpacket.grad_input._op, "grad_input"
    # Random operations skip the trial call, which would use up random numbers.
    if function and len(outputs) == 1 and not operation.is_random and _reproduces(operation, function, out):
        return partial(function, *args, **kwargs, **{out: outputs[0]})

    def compute_and_copy() -> None:
        with torch.set_grad_enabled(operation.with_grad):  # an LSTM returns its backward state only in grad mode
            values = tensors_in(op._op(*args, **kwargs))
        for output, value in zip(outputs, values, strict=True):
            output.copy_(value)

    return compute_and_copy


def _reproduces(operation: Operation, function: Any, out: str) -> bool:
    """Try `function` on copies, and return True if it writes the operation's result into the given output.

    Some functions take other arguments than their operation, and some reallocate their output.
    """
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (operation.args, operation.kwargs))
    target = torch.zeros_like(operation.outputs[0])
    place = target.data_ptr(), target.stride()
    try:
        with warnings.catch_warnings(action="error"):
            function(*args, **kwargs, **{out: target})
            expected = operation.op._op(*args, **kwargs)
    except (TypeError, RuntimeError, IndexError, Warning):
        return False
    return place == (target.data_ptr(), target.stride()) and torch.equal(target, tensors_in(expected)[0])
