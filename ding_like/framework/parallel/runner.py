"""`Parallel`: the way to launch nodes from Python, and a node's view of its run."""

import sys
from collections.abc import Callable
from typing import Any

from ding_like.framework.parallel.launch import START_TIMEOUT_S, Launch
from ding_like.framework.parallel.router import current_router

_WORTH_SHARING = ("torch", "gymnasium", "ding_like.framework.middleware")


class Parallel:
    @property
    def is_active(self) -> bool:
        """Whether this process is a node that a launcher started."""
        return current_router() is not None

    @property
    def node_id(self) -> int:
        return router.node_id if (router := current_router()) else 0

    @property
    def size(self) -> int:
        """The number of nodes."""
        return router.size if (router := current_router()) else 1

    @staticmethod
    def runner(
        n_parallel_workers: int,
        *,
        topology: str = "mesh",
        roles: str | None = None,
        start_timeout: float = START_TIMEOUT_S,
    ) -> Callable[..., list[Any]]:
        """A function `(main, *args, **kwargs)` that runs `main` on every node and returns each one's result.

        A node's exception or death ends all of them, and is raised in the caller.
        """
        launch = Launch(n_parallel_workers, topology, roles, start_timeout, script=True)

        def run(main: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
            from ding_like.framework.parallel.supervisor import supervise  # mpire takes 0.2 s to import

            launch.preload = tuple(name for name in _WORTH_SHARING if name in sys.modules)
            return supervise(launch, main, args, kwargs)

        return run
