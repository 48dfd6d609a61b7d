"""What the supervisor asks of the nodes of one launcher, be they its own or on another host."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ding_like.run.options import RunOptions


class Order(NamedTuple):
    """To start nodes, or to replace them."""

    identity: bytes
    """What `launch_id` gives."""
    members: list[int]
    topology: str
    options: dict[int, RunOptions]
    """For each node to start."""
    host: str | None = None
    """Where the others reach a node that listens on every interface."""


class News(NamedTuple):
    """What a node has sent on its line, or what its launcher says: "died", "activity", "vanished" or a signal."""

    node: int
    generation: int
    kind: str
    value: Any = None


class NodeGroup(Protocol):
    ids: list[int]
    host: str | None
    """For `Order.host`."""
    where: str
    """Follows a node's name in a message."""
    renewable: bool
    """Whether it can start nodes again after it has vanished."""

    @property
    def waitables(self) -> list[Any]: ...
    def news(self, ready: Sequence[Any]) -> Iterator[News]: ...
    def start(self, order: Order) -> None: ...
    def tell(self, node: int, kind: str, value: Any = None) -> None: ...
    def remove(self, node: int) -> None: ...
    def keep(self, run_dir: str, node: int, kind: str, value: Any) -> None: ...
