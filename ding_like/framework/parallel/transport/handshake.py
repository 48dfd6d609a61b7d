"""The handshake in which both ends of a new TCP connection prove that they hold the token, and the caller's side of it.

    each end, at once   what it is (a launcher or a node), and a nonce
    caller -> callee    its signature of both nonces
    callee -> caller    its own signature, or zeros if the caller's was wrong

After the handshake the caller sends first. `acceptor.py` has the callee's side.
"""

import errno
import hmac
import secrets
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from ding_like.errors import RunError
from ding_like.system.clock import Deadline

LAUNCHER, NODE = b"DLK1", b"DLN1"
KIND_BYTES, NONCE_BYTES, PROOF_BYTES = 4, 16, 32
HANDSHAKE_S = 10.0
_CONNECT_S = 3.0


class Refused(RunError):
    """The other end does not belong to this run."""


class WrongToken(Refused):
    def __init__(self) -> None:
        super().__init__("it has another token. Set the same DITASK_TOKEN for every launcher")


class NoLauncher(Refused):
    """The other end is a node, where a launcher was expected."""


def dial(address: str, token: bytes, kind: bytes, timeout: float = HANDSHAKE_S) -> socket.socket:
    """Try once to connect to `tcp://HOST:PORT` and do the handshake. Raises `Refused`, `OSError` or `UnicodeError`."""
    parts = urlsplit(address)
    with ExitStack() as on_failure:
        place = parts.hostname, parts.port or 0
        connection = on_failure.enter_context(socket.create_connection(place, min(timeout, _CONNECT_S)))
        if connection.getsockname() == connection.getpeername():  # dialling a free local port can connect to itself
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        call(connection, token, kind, timeout)
        on_failure.pop_all()
    return connection


def redial_pause_s(attempt: int) -> float:
    """Return the pause before the next dial. A caller must poll, since nothing announces that a remote port is open."""
    return min(0.01 * (attempt + 1), 0.2)


def call(
    connection: socket.socket, token: bytes, kind: bytes = LAUNCHER, timeout: float = HANDSHAKE_S
) -> socket.socket:
    own, silence = secrets.token_bytes(NONCE_BYTES), Deadline(timeout)
    connection.settimeout(timeout / 10)
    connection.sendall(kind + own)
    check_kind(read(connection, KIND_BYTES, silence), kind)
    nonces = own + read(connection, NONCE_BYTES, silence)
    connection.sendall(proof(token, kind, b"caller", nonces))
    if not hmac.compare_digest(read(connection, PROOF_BYTES, silence), proof(token, kind, b"callee", nonces)):
        raise WrongToken
    return connection


def check_kind(given: bytes, due: bytes) -> None:
    if (given, due) == (NODE, LAUNCHER):
        raise NoLauncher("it is a node of a launcher that has no --world-size, or whose run has begun")
    if given != due:
        raise Refused("it is another program, or another version of ding_like")


def proof(token: bytes, kind: bytes, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(token, kind + side + nonces, "sha256")


def read(connection: socket.socket, size: int, silence: Deadline) -> bytes:
    """Read exactly `size` bytes. The socket's own time-out is short, and each part that arrives restarts `silence`."""
    content = bytearray()

    def receive(timeout: float) -> bytes:
        return connection.recv(min(size - len(content), 2**20))

    while len(content) < size:
        if not (part := silence.get(receive)):
            raise ConnectionError
        content += part
        silence.restart()
    return bytes(content)
