"""The signed messages by which two nodes prove that they hold the token, and the token itself.

    caller -> callee   its nonce
    callee -> caller   its nonce, and the caller's echoed
    caller -> callee   the callee's echoed

A pipe is trusted once it has brought a fresh nonce back, so a recorded message opens nothing.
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
    """What `launch_id` gives."""
    nonce: bytes
    echo: bytes
    id_taken: bool
    address: str

    def seal(self, token: bytes) -> bytes:
        body = _LAYOUT.pack(*self[:-1], self.address.encode())
        return _sign(token, body) + body

    @classmethod
    def open(cls, message: memoryview, token: bytes) -> "SignedMessage | None":
        """None unless a holder of the token sealed it. Nothing is read before that is known."""
        body = message[_SIGNATURE_BYTES:]
        if len(body) != _LAYOUT.size or not hmac.compare_digest(message[:_SIGNATURE_BYTES], _sign(token, bytes(body))):
            return None
        node, launch, nonce, echo, id_taken, address = _LAYOUT.unpack(body)
        return cls(node, launch, nonce, echo, id_taken, address.rstrip(b"\0").decode())


def launch_id(launcher: bytes, generation: int) -> bytes:
    """`launcher` is 12 random bytes. Its first nodes have the generation 0, and each replacement a higher one."""
    return launcher + generation.to_bytes(4)


def launcher_of(launch: bytes) -> bytes:
    return launch[:12]


def generation_of(launch: bytes) -> int:
    return int.from_bytes(launch[12:])


def _sign(token: bytes, body: bytes) -> bytes:
    return hmac.digest(token, _PROTOCOL + body, "sha256")


def shared_token() -> bytes:
    """DITASK_TOKEN, else this user's token file, which is made on first use."""
    if text := os.environ.get("DITASK_TOKEN", "").strip():
        return os.fsencode(text)
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ding_like" / "token"
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Linked into place whole, so that two launchers which start at once end up with one token.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)
        token = path.read_bytes().strip()
    except OSError as error:
        raise UsageError(f"cannot use the token file {path}: {error.strerror}. Set DITASK_TOKEN instead.") from None
    if not token:
        raise UsageError(f"the token file {path} is empty. Delete it, or set DITASK_TOKEN.")
    return token
