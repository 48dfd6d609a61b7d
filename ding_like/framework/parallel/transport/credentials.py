"""The run's token, and the TLS key and certificates that every holder of the token derives from it."""

import datetime
import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ding_like.errors import UsageError

PEER_NAME = "ding_like"
_AUTHORITY_NAME = "ding_like token"
_ALWAYS = datetime.datetime(1950, 1, 1), datetime.datetime(9999, 1, 1)
"""So that no host's clock matters."""


class Credentials(NamedTuple):
    """In PEM. Both ends of a connection present `certificate`, and trust nothing but `authority`."""

    authority: str
    certificate: str
    key: str


@cache
def credentials_for(token: bytes, password: bytes | None = None) -> Credentials:
    # Imported here, since a run on one host has no use for it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # scrypt, since any caller sees the public key, and can test guesses at the token against it.
    secret = hashlib.scrypt(token, salt=b"ding_like tls 1", n=2**14, r=8, p=1, dklen=31)
    key, pem = ec.derive_private_key(int.from_bytes(secret) + 1, ec.SECP256R1()), serialization.Encoding.PEM

    def certificate(subject: str, serial: int) -> str:
        names = [x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, it)]) for it in (_AUTHORITY_NAME, subject)]
        builder = x509.CertificateBuilder().issuer_name(names[0]).subject_name(names[1]).serial_number(serial)
        builder = builder.not_valid_before(_ALWAYS[0]).not_valid_after(_ALWAYS[1]).public_key(key.public_key())
        builder = builder.add_extension(x509.BasicConstraints(subject == _AUTHORITY_NAME, None), critical=True)
        return builder.sign(key, hashes.SHA256()).public_bytes(pem).decode()

    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption).decode()
    return Credentials(certificate(_AUTHORITY_NAME, 1), certificate(PEER_NAME, 2), private)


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
