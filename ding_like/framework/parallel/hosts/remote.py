"""The supervisor's proxy for the nodes of another launcher."""

import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ding_like.errors import DingLikeError, RunError
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.launch.exit_reports import explain
from ding_like.framework.parallel.launch.node_group import News, Order
from ding_like.framework.parallel.transport.introductions import generation_of
from ding_like.system.interrupts import Interrupted

StartAgent = Callable[["RemoteNodes"], ssl.SSLSocket]


class RemoteNodes:
    def __init__(
        self,
        ids: list[int],
        connection: LauncherConnection | None,
        start_agent: StartAgent | None = None,
        timeout: float = 0,
    ) -> None:
        """`start_agent` gives a connection to a new agent. It is called when a start finds no connection."""
        self.ids, self.renewable, self.where = ids, start_agent is not None, ""
        self.host: str | None = None
        self.signum: int | None = None
        self.is_busy = False
        """True while the other launcher may have running nodes."""
        self._connection, self._start_agent, self._timeout = connection, start_agent, timeout
        self._generations: dict[int, int] = {}
        self._gone: RunError | None = None

    @property
    def is_gone(self) -> bool:
        return self._connection is None and self._gone is not None

    @property
    def waitables(self) -> list[Any]:
        return [self._connection] if self._connection else []

    def start(self, order: Order) -> None:
        if self._connection is None:
            if (start_agent := self._start_agent) is None:
                raise RunError(f"node {self.ids[0]}{self.where} cannot start, since its launcher is lost: {self._gone}")
            self._connection = LauncherConnection(lambda: start_agent(self), self._timeout)
        self._generations |= dict.fromkeys(order.options, generation_of(order.identity))
        self.is_busy = True
        self._send("start", order)

    def news(self, ready: Sequence[Any]) -> Iterator[News]:
        if (connection := self._connection) is None or connection not in ready:
            return
        for kind, value in connection.take():
            if kind == "news":
                yield value
            elif kind == "done":
                self.is_busy = False
            elif kind == "lost":
                connection.close()
                self._connection, self._gone, self.is_busy = None, value, False
                for node, generation in list(self._generations.items()):
                    yield News(node, generation, "vanished", f"is lost with its launcher: {value}.")

    def tell(self, node: int, kind: str, value: Any = None) -> None:
        self._send("tell", (node, kind, value))

    def remove(self, node: int) -> None:
        self._send("remove", node)

    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None:
        self._send("keep", (run_dir, node, kind, value))

    def dismiss(self, at_once: bool) -> None:
        if self._connection is not None and not self._connection.is_connected:  # the agent has yet to be placed
            self.close()
        self._send("end", at_once)

    def conclude(self, error: DingLikeError | None) -> None:
        self._send("over", (error, self.signum))
        if self._connection is not None:
            self._connection.hang_up()

    def close(self) -> None:
        connection, self._connection, self.is_busy = self._connection, None, False
        if connection is not None:
            connection.close()

    def _send(self, kind: str, value: Any) -> None:
        if self._connection is not None:
            self._connection.send(kind, value)


@contextmanager
def concluding(remote: Callable[[], Sequence[RemoteNodes]]) -> Iterator[None]:
    """When the block ends, send its outcome to the other launchers, so that they end in the same way."""
    outcome: DingLikeError | None = None
    try:
        yield
    except DingLikeError as error:
        outcome = error
        raise
    except KeyboardInterrupt as interrupt:
        for group in remote():
            group.signum = group.signum or (interrupt.signum if isinstance(interrupt, Interrupted) else 2)
        raise
    except BaseException as error:
        outcome = RunError(f"the first launcher failed: {explain(error)}")
        raise
    finally:
        conclude(remote(), outcome)


def conclude(remote: Sequence[RemoteNodes], outcome: DingLikeError | None = None) -> None:
    for group in remote:
        group.conclude(outcome)
    for group in remote:
        group.close()
