"""How many cores a node may use for its env workers."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from ding_like.framework.scope import CoreLimits, Scope, running_scope
from ding_like.run.options import current_options
from ding_like.system.cgroups import cgroup_folders


def own_cores() -> int:
    """The calling middleware's share of the cores, beside the other nodes of its role. It is at least 1.

    Outside a section, as before `task.run()`, it is all that this process may use.
    """
    share = share_of_cores(read_core_limits(), running_scope.get(Scope()).role_limits)
    return min(share, current_options().cores or share)


def share_of_cores(own: CoreLimits, others: Sequence[CoreLimits]) -> int:
    """Each core, and each cgroup's quota, is divided equally among the nodes that have it."""
    here = [own, *(other for other in others if other["host"] == own["host"])]
    affinities = [set(node["cores"]) for node in here]
    by_affinity = sum(Fraction(1, sum(core in cores for cores in affinities)) for core in own["cores"])
    by_quota = [quota // sum(group in node["quotas"] for node in here) for group, quota in own["quotas"].items()]
    return max(min([int(by_affinity), *map(int, by_quota)]), 1)


def read_core_limits() -> CoreLimits:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    quotas = {}
    for folder in cgroup_folders("cpu"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            if (quota := _read_quota(folder)) > 0:
                # Inside a container every cgroup has the same path, but the inode still tells them apart.
                quotas[str(folder.stat().st_ino)] = quota
    return {"host": socket.gethostname(), "cores": sorted(cores), "quotas": quotas}


def _read_quota(folder: Path) -> float:
    names = ["cpu.max"] if (folder / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    time, period = (int(word) for name in names for word in (folder / name).read_text().split())
    return time / period
