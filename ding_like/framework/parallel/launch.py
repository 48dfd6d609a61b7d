"""The launch flags, checked, and what they mean for each node."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ding_like.errors import UsageError
from ding_like.framework.parallel.greeting import MAX_ADDRESS_BYTES
from ding_like.framework.roles import MAX_NODES, parse_roles
from ding_like.run.options import RunOptions

TOPOLOGIES = ("mesh", "star", "alone")
START_TIMEOUT_S = 120.0
HEARTBEAT_TIMEOUT_S = 30.0
NEVER_S = 2e6
"""Three weeks, which is about the longest wait that `poll` takes."""

_HOST = rf"(?:[\w.-]{{1,{MAX_ADDRESS_BYTES - 20}}}|\[[\da-fA-F:.]{{2,45}}\])"
Numbers = int | Sequence[int] | None


@dataclass
class Launch:
    workers: int
    topology: str = "mesh"
    protocol: str | None = None
    address: str | None = None
    ports: Numbers = None
    node_ids: Numbers = None
    attach_to: Iterable[str] | str | None = None
    labels: Iterable[str] | str | None = None
    roles: str | None = None
    mq_type: str = "nng"
    auto_recover: bool = False
    max_retries: float = math.inf
    start_timeout: float = START_TIMEOUT_S
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S
    options: RunOptions = field(default_factory=RunOptions)
    preload: tuple[str, ...] = ()
    """Modules that are imported once and shared by all nodes."""
    script: bool = False
    """Whether each node imports the caller's `__main__` again."""

    def __post_init__(self) -> None:
        if type(self.workers) is not int or not 1 <= self.workers <= MAX_NODES:
            raise UsageError(f"the number of workers is a whole number from 1 to {MAX_NODES}, not {self.workers!r}")
        if self.mq_type != "nng":
            raise UsageError(f"the message queue {self.mq_type!r} is not built. Use nng, which needs no server.")
        if self.topology not in TOPOLOGIES:
            raise UsageError(f"there is no topology {self.topology!r}. Choose one of {', '.join(TOPOLOGIES)}.")
        if not self.max_retries >= 0:
            raise UsageError(f"--max-retries counts from 0, but is {self.max_retries!r}")
        self.start_timeout = _seconds("--start-timeout", self.start_timeout)
        self.heartbeat_timeout = _seconds("--heartbeat-timeout", self.heartbeat_timeout)
        self.ids = self._each("--node-ids", 0 if self.node_ids is None else self.node_ids, range(2**31))
        self._check_network()
        self.options.nodes = self.workers
        self.options.labels = frozenset(as_list(self.labels))
        self.options.retries = self.max_retries if self.auto_recover else 0
        if self.roles is not None:
            self.options.roles = parse_roles(self.roles)
            if len(self.options.roles) != self.workers:
                raise UsageError(
                    f"the roles {self.roles!r} are for {len(self.options.roles)} workers, but there are {self.workers}"
                )

    @property
    def needs_nodes(self) -> bool:
        """Whether one worker in the launcher's own process would not do."""
        return self.workers > 1 or self.protocol == "tcp" or self.node_ids is not None or self.auto_recover

    def listen_address(self, rank: int, socket_file: Path) -> str:
        if self.protocol == "ipc":
            return f"ipc://{socket_file}"
        return f"tcp://{self.address or '127.0.0.1'}:{self._ports[rank]}"

    def _check_network(self) -> None:
        self.targets = as_list(self.attach_to)
        wanted = {"--ports": self.ports is not None, "--address": self.address, "--attach-to": self.targets}
        networked = [flag for flag, given in wanted.items() if given]
        self.protocol = self.protocol or ("tcp" if networked else "ipc")
        if self.protocol not in ("ipc", "tcp"):
            raise UsageError(f"there is no protocol {self.protocol!r}. Choose ipc or tcp.")
        if self.protocol == "ipc" and networked:
            raise UsageError(f"{networked[0]} needs --protocol tcp: ipc sockets are private to one launcher")
        if self.address is not None and not re.fullmatch(_HOST, self.address, re.ASCII):
            raise UsageError(f"--address takes a host name or an IP address, without a port, not {self.address!r}")
        for target in self.targets:
            if not (match := re.fullmatch(rf"tcp://{_HOST}:(\d{{1,5}})", target, re.ASCII)) or int(match[1]) >= 2**16:
                raise UsageError(f"--attach-to takes addresses such as tcp://127.0.0.1:50515, not {target!r}")
        self._ports = (
            [0] * self.workers if self.ports in (None, 0) else self._each("--ports", self.ports, range(1, 2**16))
        )

    def _each(self, flag: str, given: Numbers, allowed: range) -> list[int]:
        """One number counts up from itself."""
        numbers = [given] if isinstance(given, int | str) else list(given or ())
        if len(numbers) == 1 and type(numbers[0]) is int:
            numbers = list(range(numbers[0], numbers[0] + self.workers))
        if (
            len(set(numbers)) != self.workers
            or len(numbers) != self.workers
            or not all(type(n) is int and n in allowed for n in numbers)
        ):
            raise UsageError(
                f"{flag} takes a number to count up from, or {self.workers} different ones, "
                f"from {allowed[0]} to {allowed[-1]}, but got {given!r}"
            )
        return numbers


def as_list(given: Iterable[str] | str | None) -> list[str]:
    """A text is a list with commas."""
    items = given.split(",") if isinstance(given, str) else given or ()
    return [item.strip() for item in items if item.strip()]


def _seconds(flag: str, value: float) -> float:
    if not value > 0:
        raise UsageError(f"{flag} takes seconds above 0, not {value!r}")
    return min(value, NEVER_S)
