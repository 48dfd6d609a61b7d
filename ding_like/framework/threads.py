"""Limits on the thread pools of torch and the BLAS libraries."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from threadpoolctl import threadpool_limits

from ding_like import tensors

_UNCHANGED = nullcontext()


@contextmanager
def single_threaded() -> Iterator[None]:
    """One thread in each pool, unless OMP_NUM_THREADS asks otherwise.

    Workers then do not fight over cores, and since sums depend on the thread count, one process does the same.
    """
    with ExitStack() as stack:
        if "OMP_NUM_THREADS" not in os.environ:
            if "torch" in sys.modules:
                stack.enter_context(torch_threads(1))
            stack.enter_context(threadpool_limits(1))
        yield


def torch_threads(count: int) -> AbstractContextManager[None]:
    before = tensors.torch_module().get_num_threads()
    return _UNCHANGED if before == count else _switched(count, before)


@contextmanager
def _switched(count: int, before: int) -> Iterator[None]:
    tensors.torch_module().set_num_threads(count)
    try:
        yield
    finally:
        tensors.torch_module().set_num_threads(before)
