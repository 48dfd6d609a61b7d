"""The runtime's own threads, and limits on the pools of torch and the BLAS libraries."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from threadpoolctl import threadpool_limits

from ding_like.values import tensors

_UNCHANGED = nullcontext()
_VARIABLES = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
_for_good = ExitStack()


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
            # For libraries that are loaded later, by an env say, and for child processes.
            for name in _VARIABLES - os.environ.keys():
                os.environ[name] = "1"
                stack.callback(os.environ.pop, name, None)
        yield


def cap_node(learns: bool) -> None:
    """For a node's life. The learner's torch is free until its task runs, to build a model as one process does."""
    if not learns:
        _for_good.enter_context(single_threaded())
    elif "OMP_NUM_THREADS" not in os.environ:
        threadpool_limits(1, user_api="blas")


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


def in_thread(name: str, fn: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=fn, name=f"ding_like-{name}", daemon=True)
    thread.start()
    return thread
