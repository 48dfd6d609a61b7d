"""One-way links on pynng's Push and Pull sockets, which, unlike Bus and Pub, block instead of dropping messages.

Messages are filled and read in nng's own memory. pynng's `send` and `recv` would copy each one twice more.
"""

from collections.abc import Callable

import numpy as np
import pynng
from pynng import ffi, lib
from pynng.exceptions import check_err

from ding_like.framework.parallel.codec import Buffer


class LinkClosed(Exception):
    pass


class Inlet:
    """A node's one listening socket. Each sender's messages keep their order."""

    def __init__(self, address: str) -> None:
        self._socket = pynng.Pull0(listen=address)

    def receive(self) -> Buffer:
        holder = ffi.new("nng_msg **")
        _check(lib.nng_recvmsg(self._socket.socket, holder, 0))
        message = holder[0]
        # The message lives as long as any array that views it. Freed earlier, those arrays would segfault.
        body = ffi.gc(lib.nng_msg_body(message), lambda _: lib.nng_msg_free(message))
        return np.frombuffer(ffi.buffer(body, lib.nng_msg_len(message)), np.uint8)

    def close(self) -> None:
        self._socket.close()


class Outlet:
    """The way to one peer. A send waits until the peer listens, or until `close()`."""

    def __init__(self, address: str) -> None:
        self._socket = pynng.Push0(reconnect_time_min=10, reconnect_time_max=100)
        self._socket.dial(address, block=False)

    def send(self, size: int, fill: Callable[[Buffer], None]) -> None:
        holder = ffi.new("nng_msg **")
        check_err(lib.nng_msg_alloc(holder, size))
        try:
            fill(np.frombuffer(ffi.buffer(lib.nng_msg_body(holder[0]), size), np.uint8))
        except BaseException:
            lib.nng_msg_free(holder[0])
            raise
        # Outside the `try`: a signal's exception just after a successful send must not free nng's message.
        if status := lib.nng_sendmsg(self._socket.socket, holder[0], 0):
            lib.nng_msg_free(holder[0])
            _check(status)

    def close(self) -> None:
        self._socket.close()


def _check(status: int) -> None:
    try:
        check_err(status)
    except pynng.Closed:
        raise LinkClosed from None
