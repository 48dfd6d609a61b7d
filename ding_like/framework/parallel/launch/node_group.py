"""The interface through which the supervisor controls one launcher's nodes, on this host or another."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ding_like.run.options import RunOptions


class Order(NamedTuple):
    """The supervisor's order to start or replace nodes."""

    identity: bytes
    """The launch's id and the nodes' generation, from `launch_id`."""
    members: list[int]
    topology: str
    options: dict[int, RunOptions]
    """The options of each node to start."""
    host: str | None = None
    """The address at which the other nodes reach a node that listens on every interface."""


class News(NamedTuple):
    """A message from a node's control pipe, or from its launcher: "died", "activity", "vanished" or a signal."""

    node: int
    generation: int
    kind: str
    value: Any = None


class NodeGroup(Protocol):
    ids: list[int]
    host: str | None
    """The value for `Order.host` in this group's orders."""
    where: str
    """The text that follows a node's name in a message, such as " on HOST"."""
    renewable: bool
    """True if the group can start nodes again after its launcher has been lost."""

    @property
    def waitables(self) -> list[Any]: ...
    def news(self, ready: Sequence[Any]) -> Iterator[News]: ...
    def start(self, order: Order) -> None: ...
    def tell(self, node: int, kind: str, value: Any = None) -> None: ...
    def remove(self, node: int) -> None: ...
    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None: ...
