"""One end of the socket between an env worker and its parent. Each side has one message in flight at most."""

import os
import select
import socket
import struct
import time

SPIN_S = 200e-6
"""How long to look for a message before sleeping. Waking an idle core takes longer than a cheap env's step."""
_MOST_SKIPS = 64
_SIZE = struct.Struct("Q")
_FIRST_READ = 448
"""Enough for a step's reply, and small enough for Python's quick allocator."""


class Line:
    """`multiprocessing`'s `Connection` would do, but its two reads and their copies cost as much as two CartPoles."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._poller = end, select.poll()
        self._poller.register(end, select.POLLIN)
        self._skips = self._penalty = 0

    def send(self, message: bytes) -> None:
        self._socket.sendall(_SIZE.pack(len(message)) + message)

    def receive(self) -> bytes:
        data = self._socket.recv(_FIRST_READ)
        if len(data) < _SIZE.size:
            data += self._read(_SIZE.size - len(data))
        missing = _SIZE.size + _SIZE.unpack_from(data)[0] - len(data)
        return data[_SIZE.size :] + self._read(missing) if missing else data[_SIZE.size :]

    def wait(self, seconds: float | None) -> bool:
        """Whether a message has come, or the other end has closed.

        Each spin in vain doubles the number of waits that go without one, so a slow peer costs no processor time.
        """
        poll = self._poller.poll
        if self._skips:
            self._skips -= 1
        else:
            until = time.perf_counter() + SPIN_S
            while time.perf_counter() < until:
                if poll(0):
                    self._penalty = 0
                    return True
                os.sched_yield()
            self._skips, self._penalty = self._penalty, min(2 * self._penalty + 1, _MOST_SKIPS)
        return bool(poll(None if seconds is None else 1000 * seconds))

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (got := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[got:]
        return data
