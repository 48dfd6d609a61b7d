"""Carries messages between the nodes of a run: each arrives once and in order, or the run fails.

Only the router knows the topology. A message's sequence number counts from its source to its destination, so a loss
anywhere on the way, the star's hub included, is noticed.
"""

import queue
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ding_like.errors import PeerLost, RunError
from ding_like.framework.interrupts import Interrupted
from ding_like.framework.parallel.codec import Buffer, Encoded, aligned, decode
from ding_like.framework.parallel.links import Inlet, LinkClosed, Outlet
from ding_like.framework.parallel.mailbox import Mailbox

_ENVELOPE = struct.Struct("<IIQH")  # source, destination, sequence number, length of the channel's name
_HELLO, _GOODBYE = "hello", "goodbye"
_HUB = 0


class _Returned(Exception):
    """A peer's `main` has returned."""


class Router:
    def __init__(self, node_id: int, addresses: Sequence[str], topology: str, start_timeout: float) -> None:
        self.node_id, self.size, self.start_timeout = node_id, len(addresses), start_timeout
        self.failure: RunError | None = None
        self._peers = [node for node in range(self.size) if node != node_id]
        linked = [_HUB] if topology == "star" and node_id != _HUB else self._peers
        self._inlet = Inlet(addresses[node_id])
        self._outlets = {node: Outlet(addresses[node]) for node in linked}
        self._locks = [threading.Lock() for _ in addresses]
        self._sent, self._received = [0] * self.size, [0] * self.size
        self._mailbox = Mailbox()
        self._receiver = threading.Thread(target=self._receive_all, name="ding_like-router", daemon=True)
        self._receiver.start()

    def shake_hands(self) -> None:
        """Return once every other node has been heard from."""
        deadline = time.monotonic() + self.start_timeout
        # On a thread, because a send to a node that never listens would block past the deadline.
        greeter = threading.Thread(target=self._tell_all, args=(_HELLO, None), name="ding_like-hello", daemon=True)
        greeter.start()
        for node in self._peers:
            self.receive(node, _HELLO, "it to start", deadline)
        greeter.join()

    def send(self, node: int, channel: str, value: Any) -> None:
        self._send([node], channel, Encoded(value))

    def broadcast(self, channel: str, value: Any) -> None:
        self._send(self._peers, channel, Encoded(value))

    def receive(self, node: int, channel: str, awaited: str, deadline: float | None = None) -> Any:
        """The next value from `node`. The wait ends when that node does. `awaited` words the error."""
        try:
            item = self._mailbox.get(node, channel, deadline and max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise RunError(
                f"node {self.node_id} gave up on node {node} after waiting {self.start_timeout:g} s for {awaited}. "
                "Allow more with --start-timeout."
            ) from None
        if isinstance(item, _Returned):
            raise RunError(f"main returned on node {node} while node {self.node_id} was waiting for {awaited}")
        if isinstance(item, BaseException):
            raise item
        return decode(item)

    def subscribe(self, channel: str, enqueue: Callable[[Buffer], None] | None) -> None:
        """`enqueue` gets each encoded message on the receive thread, so it must never block."""
        self._mailbox.subscribe(channel, enqueue)

    def say_goodbye(self, signum: int | None) -> None:
        """`main` has returned here, or was interrupted. The router goes on relaying until `close()`."""
        self._tell_all(_GOODBYE, signum)

    def close(self, failure: RunError) -> None:
        """End every wait and every later call with `failure`."""
        self.failure = self.failure or failure
        for node in self._peers:
            self._mailbox.end(node, self.failure)
        for outlet in self._outlets.values():
            outlet.close()
        self._inlet.close()
        if threading.current_thread() is not self._receiver:
            self._receiver.join()

    def _tell_all(self, channel: str, value: Any) -> None:
        with suppress(RunError):
            self.broadcast(channel, value)

    def _send(self, nodes: Sequence[int], channel: str, encoded: Encoded) -> None:
        name = channel.encode()
        start = aligned(_ENVELOPE.size + len(name))
        for node in nodes:

            def fill(buffer: Buffer, node: int = node) -> None:
                head = _ENVELOPE.pack(self.node_id, node, self._sent[node], len(name)) + name
                buffer.data[: len(head)] = head
                encoded.write_into(buffer[start:])
                self._sent[node] += 1

            try:
                with self._locks[node]:
                    (self._outlets.get(node) or self._outlets[_HUB]).send(start + encoded.size, fill)
            except LinkClosed:
                raise self.failure or PeerLost(f"the link to node {node} is closed") from None

    def _receive_all(self) -> None:
        try:
            while True:
                self._route(self._inlet.receive())
        except LinkClosed:
            pass
        except Exception as error:
            self.close(RunError(f"node {self.node_id} got a bad message: {error}"))

    def _route(self, message: Buffer) -> None:
        source, destination, sequence, length = _ENVELOPE.unpack_from(message.data)
        if destination != self.node_id:
            self._outlets[destination].send(len(message), lambda buffer: buffer.__setitem__(..., message))
            return
        if sequence != self._received[source]:
            raise ValueError(f"number {sequence} came from node {source} where {self._received[source]} was due")
        self._received[source] += 1
        channel = message[_ENVELOPE.size : _ENVELOPE.size + length].tobytes().decode()
        body = message[aligned(_ENVELOPE.size + length) :]
        if channel == _GOODBYE:
            signum = decode(body)
            self._mailbox.end(source, _Returned() if signum is None else Interrupted(signum))
        else:
            self._mailbox.put(source, channel, body)


_current: list[Router] = []


def current_router() -> Router | None:
    """This process's router, if it is a node."""
    return _current[-1] if _current else None


@contextmanager
def using_router(router: Router) -> Iterator[None]:
    _current.append(router)
    try:
        yield
    finally:
        _current.pop()
