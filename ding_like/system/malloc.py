"""Makes glibc keep freed memory during a run.

Otherwise glibc returns a large batch's activations to the system after every gradient step, and faults them in again in
the next. That takes up to a third of a CNN's update.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_FROM_HEAP, _KEPT = 32 * 2**20, 512 * 2**20


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.system() != "Linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _FROM_HEAP)
    libc.mallopt(_TRIM_THRESHOLD, _KEPT)
    try:
        yield
    finally:
        # The old thresholds cannot be read, so use the values at which glibc's own adjustment ends.
        libc.mallopt(_TRIM_THRESHOLD, 2 * _FROM_HEAP)
        libc.malloc_trim(0)
