"""Records the torch operations of one call, backward pass included, and replays them on the same memory.

It is to the CPU what a CUDA graph is to a GPU. The kernels are those of the eager call, but modules, autograd, views
and allocations cost nothing on replay, and for small networks they are most of the time. Python is not run again, so
whatever changes between calls must be in a tensor that was written in place.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CONSTANT = {
    getattr(torch.ops.aten, name)
    for name in ("arange", "full", "new_zeros", "ones", "ones_like", "scalar_tensor", "zeros", "zeros_like")
}


class Tape(TorchDispatchMode):
    """Record in a `with` block. Afterwards `obstacle` names an operation that cannot be replayed, if there was one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: str | None = None
        self._calls: list[Callable[[], object]] = []
        self._constants: dict[int, Callable[[], object]] = {}
        self._reads = _ValueReads(self)

    def __enter__(self) -> "Tape":
        self._reads.__enter__()  # type: ignore[no-untyped-call]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._reads.__exit__(*error)  # type: ignore[no-untyped-call]
        # A constant needs no replay unless something writes into it.
        self._calls = [call for call in self._calls if call not in self._constants.values()]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch._dynamo, which takes two seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if _DEPENDS_ON_VALUES.intersection(op.tags) or any(value.layout != torch.strided for value in made):
            self.obstacle = self.obstacle or str(op)
        elif op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...)
            self._calls.append(partial(result.detach().copy_, result.clone()))
            self._constants[_address(result)] = self._calls[-1]
        elif torch.Tag.inplace_view not in op.tags:
            # Detached, so that the tape holds the memory and the present shape, but not the autograd graph.
            args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, made))
            read = set(map(_address, given))
            if op._schema.is_mutable:
                self._constants = {address: call for address, call in self._constants.items() if address not in read}
            if not read.issuperset(map(_address, made)):  # else a view, which follows its base, or in place
                self._calls.append(_writing_into(outputs, op, args, kwargs))
                if op.overloadpacket in _CONSTANT:
                    self._constants[_address(result)] = self._calls[-1]
            elif op._schema.is_mutable:
                self._calls.append(partial(op._op, *args, **kwargs))
        return result

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()


class _ValueReads(TorchFunctionMode):
    """These hand a tensor's values to Python without an operation that the tape would see."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            self._tape.obstacle = self._tape.obstacle or f"Tensor.{func.__name__}"
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _writing_into(outputs: list[Tensor], op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], object]:
    """The cheapest call that computes `op` into `outputs`."""
    name = op.overloadpacket.__name__
    # torch's Python bindings are the quickest to call, but backward kernels have none.
    homes = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg  # type: ignore[attr-defined]
    function, out = next((getattr(home, name) for home in homes if hasattr(home, name)), None), "out"
    if name.endswith("_backward") and hasattr(op.overloadpacket, "grad_input"):
        function, out = op.overloadpacket.grad_input._op, "grad_input"
    random = torch.Tag.nondeterministic_seeded in op.tags  # a trial would use up random numbers
    if function and len(outputs) == 1 and not random and _reproduces(outputs[0], function, out, args, kwargs):
        return partial(function, *args, **kwargs, **{out: outputs[0]})
    if (
        function
        and len(outputs) == 1
        and not random
        and _reproduces(outputs[0], partial(_copied, function), "out", args, kwargs)
    ):
        return partial(_copied, function, *args, **kwargs, out=outputs[0])

    def compute_and_copy() -> None:
        result = op._op(*args, **kwargs)
        fresh = [result] if isinstance(result, Tensor) else [value for value in result if isinstance(value, Tensor)]
        for output, value in zip(outputs, fresh, strict=True):
            output.copy_(value)

    return compute_and_copy


def _copied(function: Any, /, *args: Any, out: Tensor, **kwargs: Any) -> None:
    out.copy_(function(*args, **kwargs))


def _reproduces(output: Tensor, function: Any, out: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """A trial on copies. Some functions take other arguments than their operation, and some move their output."""
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    target = torch.zeros_like(output)
    place = target.data_ptr(), target.stride()
    try:
        with warnings.catch_warnings(action="error"):
            function(*args, **kwargs, **{out: target})
    except (TypeError, RuntimeError, Warning):
        return False
    return place == (target.data_ptr(), target.stride()) and torch.equal(target, output)
