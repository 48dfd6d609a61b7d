"""Accepts a node's or a launcher's TCP connections, and passes on those whose caller proves that it holds the token.

Until then a caller is a *stranger*. Only the TLS handshake is read from a stranger, which has
`HANDSHAKE_S` to complete it. There are at most `MAX_STRANGERS`, and further callers wait in the kernel's queue.
"""

import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ding_like.errors import RunError
from ding_like.framework.parallel.transport import tls
from ding_like.framework.parallel.transport.tls import Refused
from ding_like.system.activity import GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.signal_wakeup import Wakeup, wait
from ding_like.system.threads import in_thread

MAX_STRANGERS = 128
_SHORTEST_STAY_S = 0.25
"""A stranger may be dropped to make room only after this time. A real peer needs two round trips."""
_LOOK_S = 0.05


@dataclass
class _Stranger:
    host: str
    deadline: Deadline = field(default_factory=lambda: Deadline(tls.HANDSHAKE_S))


class Acceptor:
    """Accepts on a thread, which also runs the callbacks. Both get the caller's host, and `on_peer` owns the socket."""

    def __init__(
        self,
        servers: Sequence[socket.socket],
        token: bytes,
        kind: str | None,
        on_peer: Callable[[ssl.SSLSocket, str], object],
        on_refusal: Callable[[Refused, str], object] = lambda reason, host: None,
    ) -> None:
        self._servers, self._context, self._kind = servers, tls.context_for(token, kind, is_server=True), kind
        self._on_peer, self._on_refusal = on_peer, on_refusal
        self._strangers: dict[ssl.SSLSocket, _Stranger] = {}
        """Callers that have not finished the handshake, oldest first."""
        self._proven: dict[ssl.SSLSocket, str] = {}
        """Authenticated callers. Each is passed on once it sends data, so no later step waits for a paused caller."""
        self._closing = Wakeup()
        for server in servers:
            server.setblocking(False)
        self._thread = in_thread("accept", self._serve)

    def close(self) -> None:
        """Stop accepting, and close the listening sockets too."""
        self._closing.set()
        Deadline(GRACE_S).join(self._thread)

    def _serve(self) -> None:
        try:
            while True:
                servers = self._servers if self._has_room() else ()
                watched: list[Any] = [*self._strangers, *self._proven, *servers, self._closing]
                ready = set(wait(watched, _LOOK_S if self._strangers else None))
                if self._closing in ready:
                    return
                for connection in ready & self._proven.keys():
                    self._on_peer(connection, self._proven.pop(connection))
                for connection in ready & self._strangers.keys():
                    self._hear(connection)
                for server in ready.intersection(servers):
                    self._accept(server)
                while self._strangers and self._strangers[oldest := next(iter(self._strangers))].deadline.passed:
                    self._drop(oldest)
        finally:
            for each in [*self._servers, *self._strangers, *self._proven]:
                each.close()
            self._closing.close()
            self._strangers.clear()

    def _has_room(self) -> bool:
        if len(self._strangers) < MAX_STRANGERS:
            return True
        return next(iter(self._strangers.values())).deadline.elapsed_s >= _SHORTEST_STAY_S

    def _accept(self, server: socket.socket) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            self._drop(next(iter(self._strangers)))
        try:
            connection, (host, *_) = server.accept()
        except (BlockingIOError, ConnectionError):  # the caller has left
            return
        except OSError:  # no file descriptor is free, and nothing tells when one is
            wait([self._closing], _LOOK_S)
            return
        with connection, suppress(OSError):  # the caller has left
            connection.setblocking(False)
            secure = self._context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            self._strangers[secure] = _Stranger(host)

    def _hear(self, connection: ssl.SSLSocket) -> None:
        try:
            tls.shake_hands(connection, self._kind)
            self._proven[connection] = self._strangers.pop(connection).host
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError:
            self._drop(connection)
        except Refused as reason:
            self._on_refusal(reason, self._strangers[connection].host)
            self._drop(connection)

    def _drop(self, connection: ssl.SSLSocket) -> None:
        del self._strangers[connection]
        connection.close()


def listen(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. An IPv6 `host` is in brackets, and `[::]` accepts IPv4 callers too."""
    try:
        places = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, place = min(places, key=lambda it: it[0] != socket.AF_INET)
        both = host == "[::]" and socket.has_dualstack_ipv6()
        return socket.create_server(place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise RunError(
            f"cannot listen on tcp://{host}:{port}: {reason}. Choose another with --ports or --address."
        ) from None
