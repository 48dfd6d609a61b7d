"""Validates the launch flags, and derives each node's settings from them."""

import math
import re
import secrets
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ding_like.errors import UsageError
from ding_like.framework.parallel.roles import MAX_NODES, parse_roles
from ding_like.framework.parallel.transport.credentials import shared_token
from ding_like.framework.parallel.transport.introductions import MAX_ADDRESS_BYTES
from ding_like.run.options import RunOptions

TOPOLOGIES = ("mesh", "star", "alone")
EVERY_INTERFACE = ("0.0.0.0", "[::]")
START_TIMEOUT_S = 120.0
HEARTBEAT_TIMEOUT_S = 30.0
NEVER_S = 2e6
"""About three weeks, which is close to the longest time-out that `poll` accepts."""

_HOST = rf"(?:[\w.-]{{1,{MAX_ADDRESS_BYTES - 20}}}|\[[\da-fA-F:.]{{2,45}}\])"
Numbers = int | Sequence[int] | None


@dataclass
class Launch:
    workers: int
    topology: str = "mesh"
    protocol: str | None = None
    address: str | None = None
    advertise: str | None = None
    world_size: int | None = None
    ports: Numbers = None
    node_ids: Numbers = None
    attach_to: Iterable[str] | str | None = None
    labels: Iterable[str] | str | None = None
    roles: str | None = None
    mq_type: str = "nng"
    auto_recover: bool = False
    elastic: bool = False
    max_retries: float = math.inf
    start_timeout: float = START_TIMEOUT_S
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S
    options: RunOptions = field(default_factory=RunOptions)
    preload: tuple[str, ...] = ()
    """Modules that are imported once and shared by all nodes."""
    script: bool = False
    """Whether each node imports the caller's `__main__` again."""
    meeting_port: int | None = None
    """The port on which the first launcher waits for the others, if not its nodes' ports."""
    hosts: dict[int, str] = field(default_factory=dict)
    """The expected host of each node, if a platform tells it."""
    job: str = ""
    """The platform's name for this run. It extends the token, so another run's launchers cannot join by accident."""
    outward_host: str | None = None
    """The address at which other hosts have reached the first launcher."""
    sends_console: bool = False
    """True if the first launcher shows what this launcher's nodes print."""

    def __post_init__(self) -> None:
        if type(self.workers) is not int or not 1 <= self.workers <= MAX_NODES:
            raise UsageError(f"the number of workers is a whole number from 1 to {MAX_NODES}, not {self.workers!r}")
        self.topology, self.protocol = str(self.topology).lower(), self.protocol and str(self.protocol).lower()
        if str(self.mq_type).lower() != "nng":
            raise UsageError(f"the message queue {self.mq_type!r} is not built. Use nng, which needs no server.")
        if self.topology not in TOPOLOGIES:
            raise UsageError(f"there is no topology {self.topology!r}. Choose one of {', '.join(TOPOLOGIES)}.")
        if not self.max_retries >= 0:
            raise UsageError(f"--max-retries counts from 0, but is {self.max_retries!r}")
        self.start_timeout = _seconds("--start-timeout", self.start_timeout)
        self.heartbeat_timeout = _seconds("--heartbeat-timeout", self.heartbeat_timeout)
        self.ids = self._each("--node-ids", 0 if self.node_ids is None else self.node_ids, range(2**31), self.workers)
        self.size = self.workers if self.world_size is None else self.world_size
        if type(self.size) is not int or not self.workers <= self.size <= MAX_NODES:
            raise UsageError(
                f"--world-size counts the nodes of all launchers, from this one's {self.workers} to {MAX_NODES}, "
                f"but is {self.size!r}"
            )
        self.options.elastic = self.elastic
        self._check_network()
        self._check_world()
        self.options.nodes = self.size
        self.options.labels = frozenset(as_list(self.labels))
        self.options.retries = self.max_retries if self.auto_recover else 0
        if self.roles is not None:
            self.options.roles = parse_roles(self.roles)
            if len(self.options.roles) != self.size:
                raise UsageError(
                    f"the roles {self.roles!r} are for {len(self.options.roles)} workers, but there are {self.size}"
                )

    @property
    def needs_nodes(self) -> bool:
        """True if the run needs node processes, and cannot run in the launcher's own process."""
        return self.workers > 1 or self.protocol == "tcp" or self.node_ids is not None or self.auto_recover

    @property
    def joins(self) -> bool:
        """Whether another launcher supervises this one's nodes."""
        return self.world_size is not None and bool(self.targets)

    @property
    def meeting_ports(self) -> list[int]:
        return [
            port for port in ([self.meeting_port] if self.meeting_port else [self.guest_port, *self._ports]) if port
        ]

    def choose_token(self) -> bytes:
        # Nothing can attach to ipc sockets in a private folder, so they need no token that others know.
        return (
            shared_token() + (b"" if self.elastic else self.job.encode())
            if self.protocol == "tcp"
            else secrets.token_bytes(32)
        )

    def advertised(self, outward_host: str | None) -> str | None:
        """Return the host that other nodes dial, or None if that is the address on which these nodes listen."""
        if self.advertise or self.address not in EVERY_INTERFACE:
            return self.advertise
        return f"[{outward_host}]" if ":" in (outward_host or "") else outward_host or socket.gethostname()

    def listen_address(self, node: int, socket_file: Path) -> str:
        if self.protocol == "ipc":
            return f"ipc://{socket_file}"
        return f"tcp://{self.address or '127.0.0.1'}:{self._ports[self.ids.index(node)]}"

    def _check_network(self) -> None:
        self.targets = check_targets(self.attach_to)
        wanted = {"--ports": self.ports is not None, "--address": self.address, "--attach-to": self.targets}
        wanted |= {"--advertise": self.advertise, "--world-size": self.size > self.workers, "--elastic": self.elastic}
        networked = [flag for flag, given in wanted.items() if given]
        self.protocol = self.protocol or ("tcp" if networked else "ipc")
        if self.protocol not in ("ipc", "tcp"):
            raise UsageError(f"there is no protocol {self.protocol!r}. Choose ipc or tcp.")
        if self.protocol == "ipc" and networked:
            raise UsageError(f"{networked[0]} needs --protocol tcp: ipc sockets are private to one launcher")
        for flag, host in {"--address": self.address, "--advertise": self.advertise}.items():
            if host is not None and not re.fullmatch(_HOST, host, re.ASCII):
                raise UsageError(f"{flag} takes a host name or an IP address, without a port, not {host!r}")
        if self.advertise and (self.address is None or self.advertise in EVERY_INTERFACE):
            raise UsageError("--advertise names one address that leads to --address, as in --address 0.0.0.0")
        # The first of the ports is for `ditask join`, unless a platform has counted them out.
        count = self.workers + (self.elastic and not self.joins and not self.meeting_port)
        ports = [0] * count if self.ports in (None, 0) else self._each("--ports", self.ports, range(1, 2**16), count)
        self.guest_port, self._ports = ports[0] if count > self.workers else 0, ports[-self.workers :]

    def _check_world(self) -> None:
        if self.joins and self.size == self.workers:
            raise UsageError(f"--world-size {self.size} leaves no node for the launcher that this one attaches to")
        if self.size > self.workers and not self.joins and not self.meeting_ports:
            raise UsageError(
                "with --world-size the first launcher needs --ports, for the others to find it, "
                "and each of those needs --attach-to tcp://HOST:PORT"
            )

    def _each(self, flag: str, given: Numbers, allowed: range, count: int) -> list[int]:
        """Return `count` numbers. A single number is the first of a consecutive range."""
        numbers = [given] if isinstance(given, int | str) else list(given or ())
        if len(numbers) == 1 and type(numbers[0]) is int:
            numbers = list(range(numbers[0], numbers[0] + count))
        if (
            len(set(numbers)) != count
            or len(numbers) != count
            or not all(type(n) is int and n in allowed for n in numbers)
        ):
            raise UsageError(
                f"{flag} takes a number to count up from, or {count} different ones, "
                f"from {allowed[0]} to {allowed[-1]}, but got {given!r}"
            )
        return numbers


def check_targets(attach_to: Iterable[str] | str | None, flag: str = "--attach-to") -> list[str]:
    for target in (targets := as_list(attach_to)):
        if not (match := re.fullmatch(rf"tcp://{_HOST}:(\d{{1,5}})", target, re.ASCII)) or int(match[1]) >= 2**16:
            raise UsageError(f"{flag} takes addresses such as tcp://127.0.0.1:50515, not {target!r}")
    return targets


def beat_period(heartbeat_timeout: float) -> float:
    return min(heartbeat_timeout / 10, 1.0)


def as_list(given: Iterable[str] | str | None) -> list[str]:
    """Return the stripped, non-empty items. A string is split at commas."""
    items = given.split(",") if isinstance(given, str) else given or ()
    return [item.strip() for item in items if item.strip()]


def _seconds(flag: str, value: float) -> float:
    if not value > 0:
        raise UsageError(f"{flag} takes seconds above 0, not {value!r}")
    return min(value, NEVER_S)
