"""One end of the two pipes between two processes. Each side has one message in flight at most."""

import math
import os
import select
import struct
import time

from ding_like.system.clock import Deadline

SPIN_S = 1e-3
"""How long to look for a message before sleeping. Waking an idle core takes longer than a cheap env's step."""
_MOST_SKIPS = 64
_BRIEF_MS = 20
"""Most waits within a message are shorter than this, and are spared the cost of a `Deadline`."""
_SIZE = struct.Struct("Q")
_EMPTY = _SIZE.pack(0)
_FIRST_READ = 448
"""Enough for a step's reply, and small enough for Python's quick allocator."""


class MessagePipe:
    """A lighter replacement for `multiprocessing`'s `Connection`.

    That class's socket, two reads and copies cost as much as three CartPole steps. This object owns its two files, and
    raises `TimeoutError` if the peer pauses for `patience_s` in the middle of a message.
    """

    def __init__(self, incoming: int, outgoing: int, patience_s: float = math.inf) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._patience_s = patience_s
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(incoming, select.POLLIN)
        self._writable.register(outgoing, select.POLLOUT)
        self._skips = self._penalty = 0
        for file in (incoming, outgoing):
            os.set_blocking(file, False)
            os.set_inheritable(file, False)

    def send(self, message: bytes) -> None:
        data = _SIZE.pack(len(message)) + message if message else _EMPTY
        sent = os.write(self._outgoing, data)  # the peer has read the last message, so there is room
        while sent < len(data):
            self._await(self._writable)
            sent += os.write(self._outgoing, memoryview(data)[sent:])

    def receive(self) -> bytes:
        """Read a message. Call this only after `wait` has returned True."""
        data = os.read(self._incoming, _FIRST_READ)
        if data == _EMPTY:
            return b""
        if len(data) < _SIZE.size:
            data += self._read(_SIZE.size - len(data))
        missing = _SIZE.size + _SIZE.unpack_from(data)[0] - len(data)
        return data[_SIZE.size :] + self._read(missing) if missing else data[_SIZE.size :]

    def wait(self, seconds: float | None) -> bool:
        """Wait for a message or for the other end to close, and return False on a time-out.

        Each unsuccessful busy-wait doubles the number of waits that skip it, so a slow peer costs no processor time.
        """
        poll = self._readable.poll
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
        files, self._incoming, self._outgoing = {self._incoming, self._outgoing} - {-1}, -1, -1
        for file in files:
            os.close(file)

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            self._await(self._readable)
            if not (got := os.readv(self._incoming, [rest])):
                raise EOFError
            rest = rest[got:]
        return data

    def _await(self, poller: "select.poll") -> None:
        if self._patience_s == math.inf:
            poller.poll()
        elif not poller.poll(_BRIEF_MS) and not Deadline(self._patience_s).wait(lambda left: poller.poll(1000 * left)):
            raise TimeoutError
