"""Starts the runtime's threads, and limits the thread pools of torch and the BLAS libraries."""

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
    """Limit each thread pool to one thread, unless OMP_NUM_THREADS is set.

    Workers then do not compete for cores. A single process does the same, because sums depend on the thread count.
    """
    with ExitStack() as stack:
        if "OMP_NUM_THREADS" not in os.environ:
            if "torch" in sys.modules:
                stack.enter_context(torch_threads(1))
            stack.enter_context(threadpool_limits(1))
            # The variables reach child processes, and libraries that are loaded later, for example by an env.
            for name in _VARIABLES - os.environ.keys():
                os.environ[name] = "1"
                stack.callback(os.environ.pop, name, None)
        yield


def cap_node(learns: bool) -> None:
    """Limit a node's thread pools for the rest of its life.

    The learner's torch stays unlimited until its task runs, so that it builds the model as a single process would.
    """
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


@contextmanager
def running_beside(name: str, fn: Callable[[threading.Event], object]) -> Iterator[None]:
    """Run `fn` on a thread during the block. It must return once the event that it gets is set."""
    ended = threading.Event()
    thread = in_thread(name, lambda: fn(ended))
    try:
        yield
    finally:
        ended.set()
        thread.join()


def in_thread(name: str, fn: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=fn, name=f"ding_like-{name}", daemon=True)
    thread.start()
    return thread
