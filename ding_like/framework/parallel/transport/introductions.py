"""The messages by which two nodes pair their one-way pipes into a link, and the ids that tell launches apart.

caller -> callee   its number for this call
callee -> caller   its own number, and the caller's echoed
caller -> callee   the callee's echoed
"""

import struct
from typing import NamedTuple

NO_CALL = 0
MAX_ADDRESS_BYTES = 300
_LAYOUT = struct.Struct(f"<I16sQQ?{MAX_ADDRESS_BYTES}s")


class Introduction(NamedTuple):
    node: int
    launch: bytes
    """The launch's id and the node's generation, from `launch_id`."""
    call: int
    echo: int
    id_taken: bool
    address: str

    def encode(self) -> bytes:
        return _LAYOUT.pack(*self[:-1], self.address.encode())

    @classmethod
    def decode(cls, message: memoryview) -> "Introduction | None":
        if len(message) != _LAYOUT.size:
            return None
        node, launch, call, echo, id_taken, address = _LAYOUT.unpack(message)
        return cls(node, launch, call, echo, id_taken, address.rstrip(b"\0").decode(errors="replace"))


def launch_id(launcher: bytes, generation: int) -> bytes:
    """Join the launcher's 12 random bytes and a generation, which is 0 at first and higher for each replacement."""
    return launcher + generation.to_bytes(4)


def launcher_of(launch: bytes) -> bytes:
    return launch[:12]


def generation_of(launch: bytes) -> int:
    return int.from_bytes(launch[12:])
