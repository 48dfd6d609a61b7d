"""`learn.precision`. Weights, gradients, the optimiser and the actors stay in float32 under each."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def for_forward(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    # The cache would keep a cast of the weights from before a step.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if precision == "bf16" else nullcontext()


@contextmanager
def tf32() -> Iterator[None]:
    """For the forward and the backward pass. It is a setting of the process, so it is put back."""
    matmul: Any = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
