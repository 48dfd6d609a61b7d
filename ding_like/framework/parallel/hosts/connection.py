"""The connection between two launchers. It carries `(kind, value)` pairs, and a heartbeat in both directions.

It does not use nng, because it shares its port with a node's: see `meeting.py`.
"""

import math
import pickle
import queue
import socket
import ssl
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import Any

from ding_like.errors import RunError
from ding_like.framework.parallel.launch.settings import beat_period
from ding_like.framework.parallel.transport.tls import HANDSHAKE_S
from ding_like.framework.parallel.transport.tls_relay import plain_end
from ding_like.system.activity import GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.signal_wakeup import Wakeup
from ding_like.system.threads import in_thread

_LENGTH = struct.Struct("<Q")
_MAX_WAITING = 1000


class LauncherConnection(Wakeup):
    """Becomes readable when there is a message to `take`. The last message is always `("lost", error)`."""

    def __init__(self, connect: Callable[[], ssl.SSLSocket], timeout: float) -> None:
        """`connect` returns a socket that has passed the handshake. It runs on a thread, and sends queue until then."""
        super().__init__()
        self._timeout, self._period_s = timeout, beat_period(timeout)
        self._inbox: deque[tuple[str, Any]] = deque()
        self._outbox: queue.Queue[bytes | None] = queue.Queue(_MAX_WAITING)
        self._lost, self.is_connected = threading.Event(), False
        self._taker, self._take_by = 0, Deadline(math.inf)
        self._stuck = ""
        self.send("beat", self._period_s)
        in_thread("launcher-connection", lambda: self._receive_all(connect))

    def send(self, kind: str, value: Any = None) -> None:
        if not self._lost.is_set():
            self._outbox.put(_frame(kind, value))

    def take(self) -> Iterator[tuple[str, Any]]:
        """Yield the messages that have arrived. If the caller stops early, the rest stay for the next call."""
        self.clear()
        self._take_by.restart()
        while self._inbox:
            item = self._inbox.popleft()
            if self._inbox:
                self.set()
            yield item
            self._take_by.restart()

    def promise_to_take(self, within_s: float) -> None:
        """Report this side as lost if the calling thread does not call `take` every `within_s` seconds.

        The heartbeat has its own thread, so it would otherwise continue while the caller is stuck.
        """
        self._taker, self._take_by = threading.get_ident(), Deadline(within_s)

    def give_up(self, reason: str) -> None:
        """Tell the peer to treat this side as lost, for the given reason."""
        self.send("lost", reason)

    def hang_up(self) -> None:
        """Close the sending side once the queued messages have been sent."""
        with suppress(queue.Full):
            self._outbox.put_nowait(None)

    def close(self) -> None:
        self.hang_up()
        if self.is_connected:  # the peer hangs up in turn, once it has read everything
            Deadline(GRACE_S).wait(self._lost.wait)
        super().close()

    def _receive_all(self, connect: Callable[[], ssl.SSLSocket]) -> None:
        try:
            with plain_end(connect()) as connection:
                self._converse(connection)
        except RunError as error:
            reason = error
        except TimeoutError:
            waited = self._timeout if self.is_connected else HANDSHAKE_S
            reason = RunError(
                f"it has been silent for {waited:g} s. If the link is only slow, raise --heartbeat-timeout"
            )
        except OSError as error:
            reason = RunError(f"it has hung up{f' ({error.strerror})' if error.strerror else ''}")
        except Exception as error:
            reason = RunError(f"it cannot be talked to: {error!r}")
        if self._stuck:
            reason = RunError(f"it has given up on this launcher, which was {self._stuck}")
        self._lost.set()
        with suppress(queue.Empty):  # a sender may be waiting for room
            while True:
                self._outbox.get_nowait()
        self._inbox.append(("lost", reason))
        self.set()

    def _converse(self, connection: socket.socket) -> None:
        self.is_connected, silence = True, Deadline(self._timeout)
        connection.settimeout(self._period_s)
        sender = in_thread("launcher-connection", lambda: self._send_all(connection))
        try:
            while True:
                (size,) = _LENGTH.unpack(_read(connection, _LENGTH.size, silence))
                kind, value = pickle.loads(_read(connection, size, silence))
                if kind == "beat":
                    self._period_s = min(self._period_s, value)  # the peer may have a shorter time-out
                elif kind == "lost":
                    raise RunError(value)
                else:
                    self._inbox.append((kind, value))
                    self.set()
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            self.hang_up()
            sender.join()

    def _send_all(self, connection: socket.socket) -> None:
        with suppress(OSError):
            while (frame := self._next_frame()) is not None:
                rest = memoryview(frame)
                while rest:
                    with suppress(TimeoutError):  # the receiving thread decides when the peer is lost
                        rest = rest[connection.send(rest) :]
            connection.shutdown(socket.SHUT_WR)

    def _next_frame(self) -> bytes | None:
        with suppress(queue.Empty):
            return self._outbox.get(timeout=self._period_s)
        if self._take_by.passed and (stack := sys._current_frames().get(self._taker)):
            self._stuck = f"stuck for {self._take_by.seconds:g} s, in {_own_place(stack)}"
            return _frame("lost", f"it has been {self._stuck}")
        return _frame("beat", self._period_s)


def _read(connection: socket.socket, size: int, silence: Deadline) -> bytes:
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


def _own_place(stack: FrameType) -> str:
    """Describe the innermost frame in ding_like, which says more than a frame in a library."""
    own = (frame for frame, _ in walk_stack(stack) if frame.f_globals.get("__name__", "").startswith("ding_like."))
    frame = next(own, stack)
    return f"{frame.f_code.co_qualname} at {frame.f_code.co_filename}:{frame.f_lineno}"


def _frame(kind: str, value: Any) -> bytes:
    content = pickle.dumps((kind, value))
    return _LENGTH.pack(len(content)) + content
