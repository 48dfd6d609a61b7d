"""How much memory this process can have."""

from contextlib import suppress
from itertools import product

import psutil

from ding_like.errors import ConfigError
from ding_like.system.cgroups import cgroup_folders

_ALWAYS_THERE = 10**7


def memory_limit() -> int:
    """The host's, or less in a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    for folder, name in product(cgroup_folders("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int((folder / name).read_text()))
    return min(limits)


def require_memory(size: float, setting: str) -> None:
    """`setting` names the key that asks for `size` bytes."""
    if size > _ALWAYS_THERE and size > (limit := memory_limit()):
        raise ConfigError(
            f"{setting} needs at least {size / 1e9:,.1f} GB of memory, but there are {limit / 1e9:,.1f} GB. Lower it."
        )
