"""`Parallel` launches nodes from Python, and gives a node information about its run."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.parallel.events.emitter import router_events
from ding_like.framework.parallel.launch.settings import HEARTBEAT_TIMEOUT_S, START_TIMEOUT_S, Launch, Numbers
from ding_like.framework.parallel.transport.router import current_router
from ding_like.run.options import current_options

_WORTH_SHARING = ("torch", "gymnasium", "ding_like.framework.middleware")


class Parallel:
    """Launches nodes, and describes the current node. All instances in a process share the same state."""

    @property
    def is_active(self) -> bool:
        """Whether this process is a node that a launcher started."""
        return current_router() is not None

    @property
    def node_id(self) -> int:
        """This node's id, or 0 in a single process."""
        return router.node_id if (router := current_router()) else 0

    @property
    def size(self) -> int:
        """The number of this launcher's nodes, or of the whole run's nodes with `--world-size`."""
        return len(router.members) if (router := current_router()) else 1

    @property
    def labels(self) -> set[str]:
        """The labels that the launcher was given."""
        return set(current_options().labels)

    def emit(self, event: str, /, *args: Any, **kwargs: Any) -> None:
        """Send an event to the listeners that other nodes have added through `Parallel`. No task is needed."""
        router_events().emit(event, args, kwargs, local=False, remote=True)

    def on(self, event: str, fn: Callable[..., Any]) -> None:
        """Call `fn` whenever another node emits this event through `Parallel`."""
        router_events().on(event, fn)

    def once(self, event: str, fn: Callable[..., Any]) -> None:
        """Like `on`, but call `fn` only for the next such event."""
        router_events().on(event, fn, once=True)

    def off(self, event: str, fn: Callable[..., Any] | None = None) -> None:
        """Remove `fn`, or every listener, from the events that match a glob."""
        router_events().off(event, fn)

    @staticmethod
    def runner(
        n_parallel_workers: int,
        mq_type: str = "nng",
        attach_to: Iterable[str] | None = None,
        protocol: str | None = None,
        address: str | None = None,
        ports: Numbers = None,
        topology: str = "mesh",
        labels: Iterable[str] | None = None,
        node_ids: Numbers = None,
        auto_recover: bool = False,
        max_retries: float = math.inf,
        redis_host: str | None = None,
        redis_port: int | None = None,
        startup_interval: float | None = None,
        *,
        roles: str | None = None,
        world_size: int | None = None,
        advertise: str | None = None,
        start_timeout: float = START_TIMEOUT_S,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
    ) -> Callable[..., list[Any]]:
        """A function `(main, *args, **kwargs)` that runs `main` on every node and returns each one's result.

        A node's exception or death ends all of them, and is raised in the caller. The arguments mean what `ditask`'s
        flags do. `startup_interval` has no effect, since nodes shake hands.
        """
        if redis_host is not None or redis_port is not None:
            raise UsageError("the message queue 'redis' is not built. Leave its host and port out.")
        launch = Launch(
            n_parallel_workers,
            topology=topology,
            protocol=protocol,
            address=address,
            ports=ports,
            node_ids=node_ids,
            attach_to=attach_to,
            labels=labels,
            roles=roles,
            world_size=world_size,
            advertise=advertise,
            mq_type=mq_type,
            auto_recover=auto_recover,
            max_retries=max_retries,
            start_timeout=start_timeout,
            heartbeat_timeout=heartbeat_timeout,
            script=True,
        )

        def run(main: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
            from ding_like.framework.parallel.launcher import run_nodes  # mpire takes 0.2 s to import

            launch.preload = tuple(name for name in _WORTH_SHARING if name in sys.modules)
            return run_nodes(launch, main, args, kwargs)

        return run
