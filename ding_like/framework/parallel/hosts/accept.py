"""The first launcher's side of the start: it waits for the other launchers to join."""

import ipaddress
import logging
import socket
import ssl
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.hosts.meeting import flags_for_all, listed, saying
from ding_like.framework.parallel.hosts.remote import RemoteNodes
from ding_like.framework.parallel.launch.settings import EVERY_INTERFACE, Launch
from ding_like.framework.parallel.transport.acceptor import Acceptor, listen
from ding_like.framework.parallel.transport.tls import LAUNCHER, NoLauncher, Refused
from ding_like.system.clock import Deadline
from ding_like.system.signal_wakeup import Wakeup, wait
from ding_like.system.source_digests import own_version

logger = logging.getLogger("ding_like")

_MAX_REFUSALS = 3
_IPV4_IN_IPV6 = "::ffff:"


@dataclass(eq=False)
class _Arrival:
    connection: LauncherConnection
    theirs: str
    ours: str
    """`theirs` and `ours` are the addresses of the connection's two ends."""
    hello: dict[str, Any]
    group: RemoteNodes | None = None

    @property
    def is_far(self) -> bool:
        return self.theirs != self.ours and not _is_loopback(self.theirs)


def gather(launch: Launch, token: bytes, remote: list[RemoteNodes]) -> None:
    """Wait for the other launchers. Each is added to `remote` on arrival, so that it is told of a failure too."""
    with ExitStack() as cleanup:
        servers = [cleanup.enter_context(listen(launch.address or "127.0.0.1", port)) for port in launch.meeting_ports]
        arrivals = _Arrivals(launch, token, servers, remote)
        cleanup.callback(arrivals.close)
        cleanup.enter_context(saying(lambda: f"launchers on port {launch.meeting_ports[0]}: {arrivals.absence()}"))
        deadline = Deadline(launch.start_timeout)
        while len(arrivals.ids) < launch.size:
            if deadline.passed:
                raise RunError(f"gave up after {launch.start_timeout:g} s: {arrivals.absence()}")
            arrivals.receive(deadline.left_s)
        arrivals.share_addresses()


class _Arrivals:
    def __init__(self, launch: Launch, token: bytes, servers: list[socket.socket], remote: list[RemoteNodes]) -> None:
        self._launch, self._bound, self._remote = launch, servers[0].getsockname()[0], remote
        self._callers: list[_Arrival] = []
        self._refusals: list[str] = []
        self._came: set[int] = set()
        self._arrivals: deque[_Arrival] = deque()
        self._wakeup = Wakeup()
        self._acceptor = Acceptor(servers, token, LAUNCHER, self._arrive, self._note_refusal)

    @property
    def ids(self) -> list[int]:
        return [*self._launch.ids, *(node for group in self._remote for node in group.ids)]

    def receive(self, timeout: float) -> None:
        ready = wait([self._wakeup, *(caller.connection for caller in self._callers)], timeout)
        self._wakeup.clear()
        while self._arrivals:
            self._callers.append(self._arrivals.popleft())
        for caller in [caller for caller in self._callers if caller.connection in ready]:
            for kind, value in caller.connection.take():
                self._welcome(caller, value) if kind == "hello" else self._drop(caller)
                for other in self._callers:
                    if other.group:
                        other.connection.send("waiting", self.absence())

    def absence(self) -> str:
        launch, present = self._launch, set(self.ids)
        text = f"{len(present)} of the {launch.size} nodes of --world-size have come ({listed(sorted(present))})."
        if left := sorted(self._came - present):
            text += f" Came, but left again: {listed(left)}."
        missing = [node for node in range(launch.size) if node not in present | self._came]
        if missing and present <= set(range(launch.size)):
            named = [f"{node} on {launch.hosts[node]}" if node in launch.hosts else node for node in missing]
            text += f" Missing: node{'s' * (len(missing) > 1)} {listed(named)}."
        if _is_loopback(self._bound):
            text += f" The first launcher listens on {self._bound}, so for other hosts it needs another --address."
        return " ".join([text, *self._refusals, "Allow more time with --start-timeout."])

    def share_addresses(self) -> None:
        """Work out each host's address. A node that listens on every interface is reached at its launcher's address."""
        launch, far = self._launch, [caller for caller in self._callers if caller.group and caller.is_far]
        launch.outward_host = far[0].ours if far else "127.0.0.1"
        listeners = [(launch.ids, launch.advertise or launch.address, launch.outward_host)]
        for caller in self._callers:
            if caller.group is not None:
                caller.group.host = caller.theirs if caller.is_far else launch.outward_host
                listeners.append((caller.group.ids, caller.hello["address"], caller.group.host))
        for ids, address, host in listeners if far else ():
            if address not in EVERY_INTERFACE and _is_loopback(address or "127.0.0.1"):
                raise RunError(
                    f"node {ids[0]} would listen on {address or '127.0.0.1'}, where the other hosts cannot reach it. "
                    f"Give its launcher --address {host}."
                )

    def close(self) -> None:
        """Free the ports, and hang up on launchers that have not joined."""
        self._acceptor.close()
        self._wakeup.close()
        for caller in [*self._callers, *self._arrivals]:
            if caller.group is None:
                caller.connection.close()

    def _arrive(self, connection: ssl.SSLSocket, host: str) -> None:
        """Queue a new launcher's connection. This runs on the acceptor's thread, as `_note_refusal` does."""
        theirs, ours = (it.removeprefix(_IPV4_IN_IPV6) for it in (host, connection.getsockname()[0]))
        self._arrivals.append(
            _Arrival(LauncherConnection(lambda: connection, self._launch.heartbeat_timeout), theirs, ours, {})
        )
        self._wakeup.set()

    def _note_refusal(self, reason: Refused, host: str) -> None:
        why = "it needs --world-size too" if isinstance(reason, NoLauncher) else reason
        refusal = f"Refused a peer on {host}: {why}."
        if len(self._refusals) < _MAX_REFUSALS and refusal not in self._refusals:
            self._refusals.append(refusal)
            logger.warning(refusal)

    def _welcome(self, caller: _Arrival, hello: dict[str, Any]) -> None:
        launch, before, name = self._launch, self.ids, f"the launcher on {caller.theirs}"
        caller.hello, caller.group = hello, RemoteNodes(hello["ids"], caller.connection)
        caller.group.where = f" on {caller.theirs}"
        self._remote.append(caller.group)
        self._came.update(caller.group.ids)
        if hello["version"] != own_version():
            raise RunError(
                f"{name} has ding_like {hello['version']}, and the first has {own_version()}. "
                "Install the same version on every host."
            )
        if hello["size"] != launch.size:
            raise RunError(f"{name} has --world-size {hello['size']}, and the first has {launch.size}")
        if hello["roles"] not in (None, launch.options.roles):
            raise RunError(f"{name} has other --roles than the first. They list the nodes of the whole run.")
        if lacking := [flag for flag in hello["flags"] if flag not in flags_for_all(launch)]:
            raise RunError(f"{name} has {lacking[0]}, and the first does not. Give it to the first, which decides.")
        if twice := [node for node in hello["ids"] if node in before]:
            raise RunError(
                f"two nodes have the id {twice[0]}, the second from {name}. Give each launcher its own --node-ids."
            )
        if len(self.ids) > launch.size:
            raise RunError(f"with {name} there are {len(self.ids)} nodes, but --world-size is {launch.size}")

    def _drop(self, caller: _Arrival) -> None:
        """Forget a launcher that has left, so that it can join again."""
        caller.connection.close()
        self._callers.remove(caller)
        if caller.group is not None:
            self._remote.remove(caller.group)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
