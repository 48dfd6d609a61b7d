"""One-way links on pynng's Push and Pull sockets, which, unlike Bus and Pub, block instead of dropping messages.

Messages are filled and read in nng's own memory. pynng's `send` and `recv` would copy each one twice more.
An `on_drop` runs under nng's lock, so it may only enqueue.
"""

import math
import socket
import sys
from collections.abc import Callable
from typing import Any, Protocol

import psutil
import pynng
from pynng import ffi, lib
from pynng.exceptions import check_err

from ding_like.errors import PayloadError, RunError

MAX_MESSAGE_BYTES = 2**30
_MAX_PROBE_S, _MAX_PROBES = 32767, 127


class Frame(Protocol):
    """A message's body, ready to be written in place."""

    @property
    def size(self) -> int: ...

    def write_into(self, buffer: memoryview) -> None: ...


class LinkClosed(Exception):
    pass


def check_size(size: int, what: str) -> None:
    """Past its limit a receiver drops the link and the send still succeeds, so the sender has to check."""
    if size > MAX_MESSAGE_BYTES:
        raise PayloadError(f"{what} takes {size:,} bytes, but a message holds at most {MAX_MESSAGE_BYTES:,}")


class Inlet:
    """A node's one listening socket. Each sender has a pipe to it, on which its messages keep their order."""

    def __init__(self, address: str, on_drop: Callable[[int], None], timeout: float) -> None:
        self._socket = pynng.Pull0(recv_max_size=MAX_MESSAGE_BYTES + 4096)  # and an envelope
        self._socket.tcp_keepalive = True
        self._socket.add_post_pipe_remove_cb(lambda pipe: on_drop(pipe.id))
        self._handle, self._holder = self._socket.socket, ffi.new("nng_msg **")
        try:
            self.address: str = self._socket.listen(address).url  # with the port that 0 stood for
        except pynng.NNGException as error:
            self._socket.close()
            raise RunError(f"cannot listen on {address}: {error}. Choose another with --ports or --address.") from None
        if address.startswith("tcp") and sys.platform == "linux":
            _probe_idle_pipes(int(self.address.rpartition(":")[2]), timeout)

    def receive(self) -> tuple[int, memoryview]:
        """The pipe and the message. For one thread only."""
        if status := lib.nng_recvmsg(self._handle, self._holder, 0):
            _raise(status)
        message = self._holder[0]
        # The message lives as long as any array that views it. Freed earlier, those arrays would segfault.
        body = ffi.gc(lib.nng_msg_body(message), lambda _: lib.nng_msg_free(message))
        return lib.nng_msg_get_pipe(message).id, memoryview(ffi.buffer(body, lib.nng_msg_len(message)))

    def drop(self, pipe: int) -> None:
        lib.nng_pipe_close(ffi.new("nng_pipe *", [pipe])[0])

    def close(self) -> None:
        self._socket.close()


class Outlet:
    """The way to one peer. A send waits until the peer listens, or until `close()`."""

    def __init__(self, address: str, on_drop: Callable[[], None]) -> None:
        self.address = address
        self._socket = pynng.Push0(reconnect_time_min=20, reconnect_time_max=200)
        self._socket.add_post_pipe_remove_cb(lambda pipe: on_drop())
        self._handle = self._socket.socket
        try:
            self._socket.dial(address, block=False)
        except pynng.NNGException as error:
            self._socket.close()
            raise RunError(f"cannot dial {address}: {error}") from None

    def send(self, head: Any, frame: Frame | None = None, sent: Callable[[], None] | None = None) -> None:
        """`sent` is called at the last moment at which the message could still be given up."""
        holder, size = ffi.new("nng_msg **"), len(head) + (frame.size if frame else 0)
        if status := lib.nng_msg_alloc(holder, size):
            _raise(status)
        message = holder[0]
        try:
            buffer = memoryview(ffi.buffer(lib.nng_msg_body(message), size))
            buffer[: len(head)] = head
            if frame:
                frame.write_into(buffer[len(head) :])
            if sent:
                sent()
        except BaseException:
            lib.nng_msg_free(message)
            raise
        # Outside the `try`: a signal's exception just after a successful send must not free nng's message.
        if status := lib.nng_sendmsg(self._handle, message, 0):
            lib.nng_msg_free(message)
            _raise(status)

    def close(self) -> None:
        self._socket.close()


def _probe_idle_pipes(port: int, timeout: float) -> None:
    """Have the kernel drop a pipe whose host no longer answers. Unlike a heartbeat, that needs no thread of the peer's.

    nng has no option for these times, which are hours by default. Its pipes inherit them from its listening socket.
    """
    period = min(math.ceil(timeout / 10), _MAX_PROBE_S)
    # A little longer than the launchers wait for each other, since they can say more.
    probes = min(math.ceil(timeout / period) + 2, _MAX_PROBES)
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
            with socket.fromfd(found.fd, found.family, found.type) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, period)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)


def _raise(status: int) -> None:
    try:
        check_err(status)
    except pynng.Closed:
        raise LinkClosed from None
