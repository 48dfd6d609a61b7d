"""Listens for `ditask join`, checks each caller's versions, and sends it the run's code."""

import logging
import socket
import ssl
from functools import partial
from pathlib import Path

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.hosts.guests import Guests
from ding_like.framework.parallel.hosts.meeting import host_of
from ding_like.framework.parallel.hosts.remote import RemoteNodes
from ding_like.framework.parallel.hosts.shipping import pack_package
from ding_like.framework.parallel.launch.settings import EVERY_INTERFACE, Launch
from ding_like.framework.parallel.transport.acceptor import Acceptor, listen
from ding_like.framework.parallel.transport.tls import LAUNCHER
from ding_like.system.package_versions import core_versions
from ding_like.system.signal_wakeup import wait
from ding_like.system.source_digests import own_version
from ding_like.system.threads import in_thread

logger = logging.getLogger("ding_like")


class GuestListener:
    def __init__(self, launch: Launch, token: bytes, job: bytes, package: Path, guests: Guests) -> None:
        self._launch, self._guests = launch, guests
        # Now, since the run goes on with the code that it started with.
        self._offer = {"job": job, "package": pack_package(package)}
        self._versions = {"ding_like": own_version(), **core_versions()}
        server = listen(host := launch.address or "127.0.0.1", launch.guest_port)
        host = launch.advertise or (socket.gethostname() if host in EVERY_INTERFACE else host)
        logger.warning("To add collectors, run: ditask join tcp://%s:%d", host, server.getsockname()[1])
        self._acceptor = Acceptor([server], token, LAUNCHER, lambda *it: in_thread("guest", partial(self._greet, *it)))

    def close(self) -> None:
        self._acceptor.close()

    def _greet(self, caller: ssl.SSLSocket, host: str) -> None:
        ours, theirs = host_of(caller.getsockname()), host_of((host,))
        connection = LauncherConnection(lambda: caller, self._launch.heartbeat_timeout)
        while not (message := next(connection.take(), None)):  # a silent caller ends as "lost"
            wait([connection], None)
        kind, hello = message
        if kind == "guest" and not (problem := self._compare(hello["versions"])):
            group = RemoteNodes(self._guests.new_ids(hello["count"]), connection)
            group.where, group.host = f" on {theirs}", theirs
            connection.send("welcome", {"ids": group.ids, **self._offer})
            self._guests.add(
                group, ours if self._launch.address in EVERY_INTERFACE and not self._launch.advertise else None
            )
            return
        if kind != "lost":
            problem = problem if kind == "guest" else "the run has begun. Add collectors to it with `ditask join`"
            logger.warning("Refused a launcher on %s: %s.", theirs, problem)
            connection.send("over", (RunError(f"cannot join: {problem}."), None))
        connection.close()

    def _compare(self, versions: dict[str, str]) -> str:
        differing = [
            f"the run has {name} {version}, and the joining host {versions.get(name)}"
            for name, version in self._versions.items()
            if versions.get(name) != version
        ]
        return "; ".join(differing) + ". Install the same versions" * bool(differing)
