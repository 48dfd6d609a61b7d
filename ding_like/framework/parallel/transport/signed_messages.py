"""Loads the token, and defines the signed messages by which two nodes prove that they hold it.

    caller -> callee   its nonce
    callee -> caller   its nonce, and the caller's echoed
    caller -> callee   the callee's echoed

A pipe is trusted only once it has echoed a fresh nonce, so replaying a recorded message gains nothing.
"""

import hmac
import os
import secrets
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ding_like.errors import UsageError

NO_NONCE = bytes(16)
MAX_ADDRESS_BYTES = 300
_PROTOCOL = b"ding_like wire 1"
_LAYOUT = struct.Struct(f"<I16s16s16s?{MAX_ADDRESS_BYTES}s")
_SIGNATURE_BYTES = 32


class SignedMessage(NamedTuple):
    node: int
    launch: bytes
    """The launch's id and the node's generation, from `launch_id`."""
    nonce: bytes
    echo: bytes
    id_taken: bool
    address: str

    def seal(self, token: bytes) -> bytes:
        body = _LAYOUT.pack(*self[:-1], self.address.encode())
        return _sign(token, body) + body

    @classmethod
    def open(cls, message: memoryview, token: bytes) -> "SignedMessage | None":
        """Parse the message, or return None if it is not signed with the token. The signature is checked first."""
        body = message[_SIGNATURE_BYTES:]
        if len(body) != _LAYOUT.size or not hmac.compare_digest(message[:_SIGNATURE_BYTES], _sign(token, bytes(body))):
            return None
        node, launch, nonce, echo, id_taken, address = _LAYOUT.unpack(body)
        return cls(node, launch, nonce, echo, id_taken, address.rstrip(b"\0").decode())


def launch_id(launcher: bytes, generation: int) -> bytes:
    """Join the launcher's 12 random bytes and a generation, which is 0 at first and higher for each replacement."""
    return launcher + generation.to_bytes(4)


def launcher_of(launch: bytes) -> bytes:
    return launch[:12]


def generation_of(launch: bytes) -> int:
    return int.from_bytes(launch[12:])


def _sign(token: bytes, body: bytes) -> bytes:
    return hmac.digest(token, _PROTOCOL + body, "sha256")


def shared_token() -> bytes:
    """Return DITASK_TOKEN, or else the content of this user's token file, which is created on first use."""
    if text := os.environ.get("DITASK_TOKEN", "").strip():
        return os.fsencode(text)
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ding_like" / "token"
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Link a complete file into place, so that two launchers which start at once get the same token.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)
        token = path.read_bytes().strip()
    except OSError as error:
        raise UsageError(f"cannot use the token file {path}: {error.strerror}. Set DITASK_TOKEN instead.") from None
    if not token:
        raise UsageError(f"the token file {path} is empty. Delete it, or set DITASK_TOKEN.")
    return token
