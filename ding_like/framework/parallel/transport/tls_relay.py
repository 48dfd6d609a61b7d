"""Gives a TLS connection the form of a plain socket, which nng can take over and two threads can share."""

import select
import selectors
import socket
import ssl
from contextlib import suppress

from ding_like.system.activity import GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.threads import in_thread

_CHUNK, _READ_BYTES, _RECORD_BYTES = 2**20, 2**16, 2**14
_MUST_WAIT = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_Selector = selectors.PollSelector if hasattr(select, "poll") else selectors.SelectSelector


def plain_end(connection: ssl.SSLSocket) -> socket.socket:
    """Return a socket whose bytes a thread relays to and from `connection`. Closing either end closes the other."""
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    inner, outer = socket.socketpair()
    for end in (inner, outer):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK)
    in_thread("tls", lambda: _relay(connection, inner))
    return outer


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self.source, self.sink = source, sink
        self.pending, self.has_ended = memoryview(b""), False

    def move(self, can_read: bool) -> None:
        """Pass on all that can be passed without waiting."""
        while self.pending or (can_read and not self.has_ended):
            if not self.pending:
                self.pending, can_read = self._read()
            try:
                while self.pending:
                    self.pending = self.pending[self.sink.send(self.pending) :]
            except _MUST_WAIT:
                return

    def _read(self) -> tuple[memoryview, bool]:
        """Return what has arrived, and whether there may be more. TLS gives one record a call."""
        parts, size, is_more = [], 0, True
        try:
            while is_more and size < _CHUNK:
                parts.append(part := self.source.recv(_READ_BYTES))
                size, self.has_ended, is_more = size + len(part), not part, len(part) >= _RECORD_BYTES
        except _MUST_WAIT:
            is_more = False
        except OSError:  # what came before the error is still delivered
            self.has_ended = True
        return memoryview(b"".join(parts)), is_more


def _relay(connection: ssl.SSLSocket, plain: socket.socket) -> None:
    out, back = _Direction(plain, connection), _Direction(connection, plain)
    with connection, plain, _Selector() as selector, suppress(OSError):
        connection.setblocking(False)
        plain.setblocking(False)
        closing: Deadline | None = None
        ready = {connection, plain}
        while not (closing and closing.passed):
            back.move(connection in ready)
            try:
                out.move(plain in ready)
            except OSError:  # the peer is gone, but may have sent something first
                out.pending, out.has_ended = memoryview(b""), True
            if back.has_ended and not back.pending:
                return
            if out.has_ended and not out.pending and closing is None:
                closing = Deadline(GRACE_S)
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_WR)  # TLS's own would stop the reading too
            ready = _wait(selector, [out, back], closing.left_s if closing else None)


def _wait(selector: selectors.BaseSelector, directions: list[_Direction], timeout: float | None) -> set[socket.socket]:
    """Wait until a direction can move, and return the sources that are worth reading."""
    wanted: dict[socket.socket, int] = {}
    for it in directions:
        if it.pending or not it.has_ended:
            end, event = (it.sink, selectors.EVENT_WRITE) if it.pending else (it.source, selectors.EVENT_READ)
            wanted[end] = wanted.get(end, 0) | event
    if wanted != {key.data: key.events for key in selector.get_map().values()}:
        for key in list(selector.get_map().values()):
            selector.unregister(key.fd)
        for end, events in wanted.items():
            selector.register(end, events, end)
    ready = {key.data for key, _ in selector.select(timeout)}
    return ready | {it.source for it in directions if it.pending}
