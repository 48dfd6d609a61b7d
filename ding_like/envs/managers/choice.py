"""Which manager steps a node's envs."""

import math
import os
from typing import Any, NamedTuple

from ding_like.envs.buffers import Buffers
from ding_like.envs.managers.in_process import InProcessManager
from ding_like.envs.managers.probe import Findings
from ding_like.envs.managers.protocol import Job, Manager, Timeouts
from ding_like.envs.managers.vector import VectorManager
from ding_like.envs.managers.watched import WatchedManager
from ding_like.errors import PayloadError
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.framework.runtime.cores import own_cores
from ding_like.run.options import current_options
from ding_like.system.memory import require_memory

WORTH_WORKERS_S = 500e-6
"""The step time of all a node's envs above which two workers save more than their round trip costs."""
_WORKER_BYTES = 20e6
"""The memory of an interpreter with numpy and Gymnasium."""
_TIMEOUTS = {"start_timeout": 300.0, "reset_timeout": 120.0, "step_timeout": 60.0}
"""The time-outs, in seconds, that `auto` stands for."""


class Choice(NamedTuple):
    manager: str
    workers: int
    reason: str


def timeouts_of(settings: Any) -> Timeouts:
    given = [usual if settings[key] == "auto" else settings[key] for key, usual in _TIMEOUTS.items()]
    return Timeouts(*((current_options().timeouts and seconds) or math.inf for seconds in given))


def asking_for_workers(settings: Any) -> str | None:
    """Return a key that the user has set and that only the subprocess manager uses, or None."""
    return next((f"env.{key}" for key in (*_TIMEOUTS, "per_worker") if settings[key] not in (None, "auto")), None)


def choose(settings: Any, job: Job, found: Findings) -> Choice:
    """Choose the manager and the number of workers. `settings` is the config's `env`."""
    count = len(job.indices)
    workers = -(-count // settings.per_worker) if settings.per_worker else min(count, own_cores())
    manager, reason = settings.manager, "as env.manager says"
    if manager == "auto" or (manager == "native" and not found.vector):
        manager, reason = _choose_by(settings, found, count, workers)
        if manager == "subprocess":
            try:
                dumps(job.recipe.portable(), "the env's function")
            except PayloadError as error:
                manager, reason = "base", f"because {error}"
        if settings.manager == "native":
            reason = f"since the id has no vector form of the same task, and {reason}"
    if manager == "subprocess":
        require_memory(workers * _WORKER_BYTES, f"env.per_worker {settings.per_worker}, with {workers:,} workers,")
    return Choice(manager, workers, reason)


def build_manager(choice: Choice, job: Job, settings: Any, found: Findings) -> Manager:
    if choice.manager == "subprocess":
        from ding_like.envs.managers.subprocess import SubprocessManager  # its imports exist only on POSIX

        return SubprocessManager(job, choice.workers)
    if settings.manager == "auto":
        return WatchedManager(job, choice.manager == "native", found.step_s)
    if choice.manager == "native":
        return VectorManager(job)
    return InProcessManager(job, Buffers(job.spaces, len(job.indices)))


def _choose_by(settings: Any, found: Findings, count: int, workers: int) -> tuple[str, str]:
    if found.vector:
        return "native", "because it is a vector env"
    if os.name != "posix":
        return "base", "because workers need Linux or macOS"
    if key := asking_for_workers(settings):
        return "subprocess", f"because {key} is set"
    if current_options().isolate_envs:
        return "subprocess", "because an env has taken its process down"
    if found.shared_state:  # its results depend on the layout, so that must not depend on a timing
        return "base", f"because its copies share {found.shared_state}"
    timing = f"because a step takes {found.step_s * 1e3:.2g} ms"
    if count * found.step_s < WORTH_WORKERS_S:
        return "base", timing
    return ("subprocess", timing) if workers > 1 else ("base", "because workers would have only one core or env")
