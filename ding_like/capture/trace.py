"""Records the torch operations of one call, backward pass included, and checks that they can replace the call."""

import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import TensorWeakRef

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED = {"aten::resize_", "aten::resize_as_", "aten::_pack_padded_sequence"}
_TO_PYTHON = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__float__, Tensor.__index__}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_MASKS = (torch.bool, torch.uint8)
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Operation(NamedTuple):
    """One recorded operation. Its tensors are detached: they keep their memory and shape, but no autograd graph."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    reads: set[int]
    """This and the next two fields identify blocks of memory by `address`."""
    creates: set[int]
    changes: set[int]
    with_grad: bool

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


class Trace(TorchDispatchMode):
    """Records the operations in a `with` block. If they cannot be replayed, `obstacle` says why afterwards."""

    def __init__(self, device: torch.device, can_undo: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        """View operations are left out, since a view shares the memory of its base."""
        self.obstacle: str | None = None
        self._device, self._reads = device, _ValueReads(self)
        self._of_numpy: set[int] = set()
        self._made: list[TensorWeakRef] = []
        self._random_state = torch.get_rng_state() if can_undo else None
        self._originals: dict[int, tuple[Any, Any]] = {}
        """With `can_undo`, each block of memory that the call has changed, and a copy from before that."""

    def __enter__(self) -> "Trace":
        self._reads.__enter__()  # type: ignore[no-untyped-call]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._reads.__exit__(*error)  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports torch._dynamo, which takes two seconds

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def own(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy if it shares memory from before the call."""
        is_new = any(address(tensor) in operation.creates for operation in self.operations)
        return tensor.detach() if is_new else tensor.detach().clone()

    def refuse_other_memory(self, known: set[int]) -> None:
        """Refuse a call that has used a tensor from before it, unless its address is `known`."""
        known = known.union(self._of_numpy, [0], *(operation.creates for operation in self.operations))
        if any(operation.reads - known for operation in self.operations):
            self.refuse("it uses a tensor that no attribute, global or closure holds")

    def still_held(self) -> set[int]:
        """The addresses of the call's tensors that other code has kept, and so may read after a replay."""
        return {address(tensor) for made in self._made if (tensor := made()) is not None}

    def undo(self) -> None:
        """Put back what the call has changed in memory from before it, and the CPU's random generator."""
        assert self._random_state is not None
        own = set().union(*(operation.creates for operation in self.operations))
        for place, (storage, original) in self._originals.items():
            if place not in own:
                storage.copy_(original)
        torch.set_rng_state(self._random_state)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (kwargs or {}).get("generator") is not None:
            self.refuse("it draws from a torch.Generator of its own")
        if self._random_state is not None:
            with torch._C.DisableTorchFunction():
                for tensor in _written(op, args, kwargs or {}):
                    if address(tensor) not in self._originals:
                        self._originals[address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = op(*args, **(kwargs or {}))
        if op._schema.name in _UNTAGGED:
            self.refuse(f"it calls {op}")
        if not (self.obstacle or torch.Tag.inplace_view in op.tags):
            with torch._C.DisableTorchFunction():
                self._note(op, args, kwargs or {}, tensors_in(result))
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], made: list[Tensor]) -> None:
        given = tensors_in((args, tuple(kwargs.values())))
        if _depends_on_values(op, given):
            return self.refuse(f"it calls {op} in {_users_line()}, which reads a tensor's values")
        if any(it.layout != torch.strided or it._is_zerotensor() for it in made + given):  # neither has plain memory
            return self.refuse(f"it calls {op}")
        if torch.is_inference_mode_enabled():  # its operations arrive without the tags that say what they read
            return self.refuse(f"it uses inference_mode in {_users_line()}, and not no_grad")
        if any(it.device.type != self._device.type and it.numel() for it in made + given):
            return self.refuse(f"it calls {op} on a tensor that is not on {self._device}")
        self._made += map(TensorWeakRef, made)
        reads = set(map(address, given))
        creates, changes = set(map(address, made)) - reads, set(map(address, _written(op, args, kwargs)))
        if op is torch.ops.aten.lift_fresh.default:  # a tensor made from Python or numpy values
            if made[0].untyped_storage().resizable():
                op, args, reads, creates = torch.ops.aten.clone.default, (made[0].clone(),), set(), reads
            else:
                self._of_numpy |= reads
        if changes & self._of_numpy:  # a trace cannot tell whether the array is new in each call or kept
            return self.refuse("it writes into a numpy array")
        if creates or changes:
            kwargs = {name: _detached(value) for name, value in kwargs.items()}
            memory, with_grad = (reads, creates, changes), torch.is_grad_enabled()
            self.operations.append(Operation(op, _detached(args), kwargs, _detached(made), *memory, with_grad))
        return None


class _ValueReads(TorchFunctionMode):
    """Refuses calls that pass a tensor's values to Python without an operation that the trace would see."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        if func is F.one_hot and len(given) == 2 and not isinstance(given[1], Tensor) and given[1] > 0:
            return given[0].new_zeros(*given[0].shape, given[1]).scatter_(-1, given[0][..., None], 1)  # without a read
        if func in _TO_PYTHON or (func in _INDEXING and _has_tensor_in_list(given[1])):
            self._trace.refuse(f"it calls Tensor.{func.__name__} in {_users_line()}")
        elif (func in _FROM_LISTS and tensors_in([it for it in given if not isinstance(it, Tensor)])) or (
            func in (torch.tensor_split, Tensor.tensor_split) and len(tensors_in(given)) > 1
        ):
            self._trace.refuse(f"it has {func.__name__} read a tensor's values")
        return func(*args, **(kwargs or {}))


def _depends_on_values(op: Any, given: list[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(it.dtype in _MASKS for it in given[1:])
    only_checks = op.namespace == "aten" and not (op._schema.returns or op._schema.is_mutable)
    return only_checks or bool(_DEPENDS_ON_VALUES.intersection(op.tags))


def _has_tensor_in_list(index: Any) -> bool:
    """torch reads the values of these, to make one index of them."""
    return any(isinstance(it, list) and tensors_in(it) for it in (index if isinstance(index, tuple) else [index]))


def _users_line() -> str:
    """The innermost place on the stack that is outside torch and this package."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", f"{__package__}.")):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "torch"


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _detached(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = op._schema
    # Batch norm updates its running statistics, though its schema does not say so.
    if not (schema.is_mutable or "batch_norm" in schema.name):
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return tensors_in([given.get(name) for name in (*names, "running_mean", "running_var")])
