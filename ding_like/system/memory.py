"""Finds out how much memory this process may use."""

from contextlib import suppress
from itertools import product

import psutil

from ding_like.errors import ConfigError
from ding_like.system.cgroups import cgroup_folders

_ALWAYS_THERE = 10**7


def memory_limit() -> int:
    """Return the host's memory in bytes, or the lower limit of a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    for folder, name in product(cgroup_folders("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int((folder / name).read_text()))
    return min(limits)


def require_memory(size: float, setting: str, fix: str = "Lower it") -> None:
    """Raise a ConfigError if `size` bytes exceed the memory limit. `setting` names the key that asks for them."""
    if size > _ALWAYS_THERE and size > (limit := memory_limit()):
        raise ConfigError(
            f"{setting} needs at least {size / 1e9:,.1f} GB of memory, but there are {limit / 1e9:,.1f} GB. {fix}."
        )
