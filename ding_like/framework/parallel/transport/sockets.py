"""One-way links on pynng's Push and Pull sockets, which, unlike Bus and Pub, block instead of dropping messages.

Messages are filled and read in nng's own memory. pynng's `send` and `recv` would copy each one twice more.
An `on_drop` runs under nng's lock, so it may only enqueue.

nng's own TCP listener takes any number of callers, and holds up to a whole message for each. So TCP connections are
made here, and nng gets only those whose other end has proved to hold the token, behind a relay that does the TLS.
An ipc socket is in a private folder.
"""

import itertools
import math
import select
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import pynng
from pynng import ffi, lib
from pynng.exceptions import check_err

from ding_like.errors import PayloadError, RunError
from ding_like.framework.parallel.transport.acceptor import Acceptor, listen
from ding_like.framework.parallel.transport.credentials import PEER_NAME, credentials_for
from ding_like.framework.parallel.transport.tls import NODE, Refused, WrongToken, dial, redial_pause_s
from ding_like.framework.parallel.transport.tls_relay import plain_end
from ding_like.system.threads import in_thread

MAX_MESSAGE_BYTES = 2**30
_MAX_PROBE_S, _MAX_PROBES = 32767, 127
_LOOK_S = 0.05


class Frame(Protocol):
    """A message's body, ready to be written in place."""

    @property
    def size(self) -> int: ...

    def write_into(self, buffer: memoryview) -> None: ...


class LinkClosed(Exception):
    pass


def check_size(size: int, what: str) -> None:
    """Refuse an oversized message. The sender must check: the receiver would drop the link while the send succeeds."""
    if size > MAX_MESSAGE_BYTES:
        raise PayloadError(f"{what} takes {size:,} bytes, but a message holds at most {MAX_MESSAGE_BYTES:,}")


class _Link:
    def __init__(self, own: pynng.Socket) -> None:
        self._socket, self._handle, self._holder = own, own.socket, ffi.new("nng_msg **")
        self._closed, self._changing = False, threading.RLock()

    def close(self) -> None:
        """Close the socket. If another thread is closing it, wait until that has finished."""
        with self._changing:
            if not self._closed:
                self._closed = True
                self._socket.close()

    def _secured(self, address: str, token: bytes, is_server: bool) -> str:
        """Return the address for nng's own listener or dialler, and set up its TLS if that is a TCP address."""
        if not address.startswith("tcp"):
            return address
        own, config = credentials_for(token), pynng.TLSConfig
        self._socket.tls_config = config(
            config.MODE_SERVER if is_server else config.MODE_CLIENT,
            server_name=None if is_server else PEER_NAME,
            ca_string=own.authority,
            own_key_string=own.key,
            own_cert_string=own.certificate,
            auth_mode=config.AUTH_MODE_REQUIRED,
        )
        return f"tls+{address}"

    def _hand_to_nng(self, connection: socket.socket) -> None:
        """Give nng the connection as a pipe. nng gets a duplicate, so the caller still closes `connection`."""
        connection.setblocking(False)
        with self._changing:
            if not self._closed:
                # Each connection gets its own listener: nng 1.11 mixes up descriptors that queue in one listener.
                listener = self._socket.listen("socket://").listener
                check_err(lib.nng_listener_set_int(listener, b"socket:fd", connection.dup().detach()))


class PullSocket(_Link):
    """A node's one listening socket. Each sender has a pipe to it, on which its messages keep their order."""

    def __init__(
        self, address: str, token: bytes, on_drop: Callable[[int], None], on_refusal: Callable[[], None], timeout: float
    ) -> None:
        super().__init__(pynng.Pull0(recv_max_size=MAX_MESSAGE_BYTES + 4096))  # with room for an envelope
        self._socket.add_post_pipe_remove_cb(lambda pipe: on_drop(pipe.id))
        self._acceptor: Acceptor | None = None
        try:
            if _is_screened(address):
                host, _, port = address.removeprefix("tcp://").rpartition(":")
                server = listen(host, int(port))
                self.address = f"tcp://{host}:{server.getsockname()[1]}"
                self._acceptor = Acceptor([server], token, NODE, partial(self._admit, timeout), lambda *_: on_refusal())
            else:
                self._socket.tcp_keepalive = True
                # The URL has the real port, if port 0 was asked for.
                self.address = self._socket.listen(self._secured(address, token, True)).url.removeprefix("tls+")
        except pynng.NNGException as error:
            raise RunError(f"cannot listen on {address}: {error}. Choose another with --ports or --address.") from None

    def receive(self) -> tuple[int, memoryview]:
        """Wait for a message, and return its pipe's id and its bytes. Only one thread may call this."""
        if status := lib.nng_recvmsg(self._handle, self._holder, 0):
            _raise(status)
        message = self._holder[0]
        # The message lives as long as any array that views it. Freed earlier, those arrays would segfault.
        body = ffi.gc(lib.nng_msg_body(message), lambda _: lib.nng_msg_free(message))
        return lib.nng_msg_get_pipe(message).id, memoryview(ffi.buffer(body, lib.nng_msg_len(message)))

    def drop(self, pipe: int) -> None:
        lib.nng_pipe_close(ffi.new("nng_pipe *", [pipe])[0])

    def close(self) -> None:
        if self._acceptor is not None:
            self._acceptor.close()
        super().close()

    def _admit(self, timeout: float, connection: ssl.SSLSocket, host: str) -> None:
        with suppress(OSError):  # after an error the caller dials again
            _probe_when_idle(connection, timeout)
            with plain_end(connection) as plain:
                self._hand_to_nng(plain)


class PushSocket(_Link):
    """The sending socket to one peer. A send waits until the peer listens, or until `close()`."""

    def __init__(self, address: str, token: bytes, on_drop: Callable[[], None]) -> None:
        super().__init__(pynng.Push0(reconnect_time_min=20, reconnect_time_max=200))
        self.address, self._sending = address, threading.RLock()
        self._settled = settled = threading.Event()
        """Set once the socket has connected or has been closed."""
        self._socket.add_post_pipe_connect_cb(lambda pipe: settled.set())
        self._socket.add_post_pipe_remove_cb(lambda pipe: on_drop())
        if _is_screened(address):
            in_thread("dial", partial(self._dial, token, on_drop))
            return
        try:
            self._socket.dial(self._secured(address, token, False), block=False)
        except pynng.NNGException as error:
            self._socket.close()
            raise RunError(f"cannot dial {address}: {error}") from None

    def send(self, head: Any, frame: Frame | None = None, sent: Callable[[], None] | None = None) -> None:
        """Send `head` and `frame` as one message. `sent` is called just before the message is handed to nng."""
        holder, size = self._holder, len(head) + (frame.size if frame else 0)
        with self._sending:
            if self._closed:
                raise LinkClosed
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
        """Close the socket and wait for any send in progress. No thread is inside nng for it after that."""
        super().close()
        self._settled.set()
        with self._sending:
            pass

    def _dial(self, token: bytes, on_wrong_token: Callable[[], None]) -> None:
        for attempt in itertools.count():
            try:
                with plain_end(dial(self.address, token, NODE)) as connection:
                    self._hand_to_nng(connection)
                    # nng shuts the connection if its own handshake takes 10 s, as it does across a pause.
                    hung_up = select.poll()
                    hung_up.register(connection, select.POLLHUP)
                    while not self._settled.wait(_LOOK_S) and not hung_up.poll(0):
                        pass
            except WrongToken:
                on_wrong_token()
                return
            except (OSError, UnicodeError, Refused):  # the peer's launcher may still hold the port
                pass
            if self._settled.wait(redial_pause_s(attempt)):
                return


def _is_screened(address: str) -> bool:
    """True if the connection is made here, and not by nng. On Windows nng cannot take over a connection."""
    return address.startswith("tcp") and sys.platform != "win32"


def _probe_when_idle(connection: socket.socket, timeout: float) -> None:
    """Have the kernel drop the connection if the host stops answering. This needs no thread on the peer."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        period = min(math.ceil(timeout / 10), _MAX_PROBE_S)
        # Wait slightly longer than the launchers wait for each other, since their error says more.
        probes = min(math.ceil(timeout / period) + 2, _MAX_PROBES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, period)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)


def _raise(status: int) -> None:
    try:
        check_err(status)
    except pynng.Closed:
        raise LinkClosed from None
