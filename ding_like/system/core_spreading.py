"""Moves busy processes that share a core apart, without pinning them."""

import os
from collections.abc import Sequence
from contextlib import suppress

import psutil


def spread_over_cores(processes: Sequence[psutil.Process]) -> None:
    """Linux sees no reason to: with their waiting parent on another core, the load looks even.

    Call it while they start no thread, which would inherit the brief pin.
    """
    if not hasattr(os, "sched_setaffinity"):
        return
    with suppress(psutil.Error, OSError):  # whoever waits for a process reports its death
        cores = [process.cpu_num() for process in processes]
        for place, process in enumerate(processes):
            if cores[place] in cores[:place] and (free := (allowed := os.sched_getaffinity(process.pid)) - {*cores}):
                cores[place] = min(free, key=lambda core: abs(core - cores[place]))
                try:
                    os.sched_setaffinity(process.pid, [cores[place]])
                finally:
                    os.sched_setaffinity(process.pid, allowed)
