"""`learn.precision`. Weights, gradients, the optimiser and the actors stay in float32 under each."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


@contextmanager
def bf16(device: torch.device) -> Iterator[None]:
    """Run the enclosed forward pass in bfloat16."""
    # Autocast's cache would keep a cast of the weights from before a gradient step.
    with (
        torch.autocast(device.type, torch.bfloat16, cache_enabled=False),
        RecurrentInFloat32(device) if device.type == "cuda" else nullcontext(),
    ):
        yield


class RecurrentInFloat32(TorchFunctionMode):
    """Keeps recurrent layers in float32.

    Autocast may give cuDNN's recurrent layers float16, whose gradients vanish without loss scaling.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **(kwargs or {}))
        with torch.autocast(self._kind, enabled=False):
            widened = tree_map_only(torch.Tensor, lambda it: it.float() if it.is_floating_point() else it, args)
            return func(*widened, **(kwargs or {}))


@contextmanager
def tf32() -> Iterator[None]:
    """Enable TF32 for the enclosed forward and backward pass, and then restore this process-wide setting."""
    matmul: Any = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
