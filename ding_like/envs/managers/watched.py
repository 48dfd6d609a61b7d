"""A manager in the node's own process, under the watchdog."""

from contextlib import ExitStack
from typing import Any

from ding_like.envs.buffers import Buffers
from ding_like.envs.managers.in_process import InProcessManager
from ding_like.envs.managers.protocol import Event, Job, Phase
from ding_like.envs.managers.vector import VectorManager
from ding_like.envs.managers.watchdog import watched

_WORTH_TIMING_EACH_S = 1e-4


class WatchedManager:
    """Announces each call of the manager, which announces in more detail where that costs little."""

    def __init__(self, job: Job, is_vector: bool, step_s: float) -> None:
        self._cleanup = ExitStack()
        self._announce = announce = watched(job.timeouts, self._cleanup) or (lambda env, phase: None)
        self._stepping = Phase.RESET if is_vector else Phase.STEP  # a vector env resets within its step
        self._inner: Any = (
            VectorManager(job)
            if is_vector
            else InProcessManager(job, Buffers(job.spaces, len(job.indices)), announce, step_s > _WORTH_TIMING_EACH_S)
        )
        self.buffers = self._inner.buffers

    def step(self) -> list[Event]:
        self._announce(-1, self._stepping)
        try:
            return self._inner.step()  # type: ignore[no-any-return]
        finally:
            self._announce(-1, Phase.IDLE)

    def close(self) -> None:
        with self._cleanup:
            self._announce(-1, Phase.CLOSE)
            self._inner.close()

    def __getattr__(self, name: str) -> Any:
        """The manager's other methods."""
        method = getattr(self._inner, name)

        def announced(*args: Any) -> Any:
            self._announce(-1, Phase.BUILD)
            try:
                return method(*args)
            finally:
                self._announce(-1, Phase.IDLE)

        return announced
