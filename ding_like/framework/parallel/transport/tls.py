"""TLS on every TCP connection. Each end must present the certificate that follows from the token.

A node's connection is what nng calls `tls+tcp`. A launcher's names a protocol of its own, through ALPN.
"""

import errno
import secrets
import socket
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from ding_like.errors import RunError
from ding_like.framework.parallel.transport.credentials import credentials_for
from ding_like.system.clock import Deadline

LAUNCHER, NODE = "ding_like launcher", None
HANDSHAKE_S = 10.0
_CONNECT_S = 3.0
_PASSWORD = secrets.token_hex(32).encode()
_OTHER_CERTIFICATE = ("CERTIFICATE", "UNKNOWN_CA", "DECRYPT_ERROR")


class Refused(RunError):
    """The other end does not belong to this run."""


class WrongToken(Refused):
    def __init__(self) -> None:
        super().__init__("it has another token. Set the same DITASK_TOKEN for every launcher")


class NoLauncher(Refused):
    """The other end is a node, where a launcher was expected."""


def dial(address: str, token: bytes, kind: str | None, timeout: float = HANDSHAKE_S) -> ssl.SSLSocket:
    """Try once to connect to `tcp://HOST:PORT` and do the handshake. Raises `Refused`, `OSError` or `UnicodeError`."""
    parts, context = urlsplit(address), context_for(token, kind, is_server=False)
    with ExitStack() as on_failure:
        plain = on_failure.enter_context(
            socket.create_connection((parts.hostname, parts.port or 0), min(timeout, _CONNECT_S))
        )
        if plain.getsockname() == plain.getpeername():  # dialling a free local port can connect to itself
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        connection = on_failure.enter_context(context.wrap_socket(plain, do_handshake_on_connect=False))
        connection.settimeout(timeout / 10)
        Deadline(timeout).get(lambda left: shake_hands(connection, kind))
        on_failure.pop_all()
    return connection


def redial_pause_s(attempt: int) -> float:
    """Return the pause before the next dial. A caller must poll, since nothing announces that a remote port is open."""
    return min(0.01 * (attempt + 1), 0.2)


def shake_hands(connection: ssl.SSLSocket, kind: str | None) -> None:
    """Go on with the handshake. It raises `Refused`, or an `OSError` if it must wait or the peer has hung up."""
    try:
        connection.do_handshake()
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
        raise
    except ssl.SSLError as error:
        if any(sign in str(error.reason) for sign in _OTHER_CERTIFICATE):
            raise WrongToken from None
        raise Refused("it is another program, or another version of ding_like") from None
    if kind and connection.selected_alpn_protocol() != kind:
        raise NoLauncher(
            "it is a node of a launcher that has neither --world-size nor --elastic, or whose run has begun"
        )


@cache
def context_for(token: bytes, kind: str | None, is_server: bool) -> ssl.SSLContext:
    credentials = credentials_for(token, _PASSWORD)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_verify_locations(cadata=credentials.authority)
    with _as_file(credentials.certificate + credentials.key) as path:  # Python reads a key only from a file
        context.load_cert_chain(path, password=_PASSWORD)
    if kind:
        context.set_alpn_protocols([kind])
    if is_server:
        context.num_tickets = 0
    return context


@contextmanager
def _as_file(text: str) -> Iterator[Path]:
    if sys.platform == "linux":  # without a name, so that no kill can leave it behind
        with tempfile.TemporaryFile("w") as file:
            print(text, file=file, flush=True)
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "key.pem")).write_text(text)
            yield path
