"""Forwards a node's log, status and console output to its launcher, when their destination is on another host."""

import itertools
import queue
import threading
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TextIO

from ding_like.system.threads import in_thread

_MAX_WAITING = 1000


class LogForwarder:
    """Sends on a thread, since a print may come from a signal handler, or be interrupted halfway."""

    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send = send
        self._waiting: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._thread = in_thread("log-forwarder", self._carry)

    def take(self, kind: str, value: Any) -> None:
        self._waiting.put((kind, value))
        if self._waiting.qsize() > _MAX_WAITING and threading.current_thread() is not self._thread:
            self.flush()

    def flush(self) -> None:
        self._waiting.put(("flush", done := threading.Event()))
        done.wait()

    def _carry(self) -> None:
        while True:
            items = [self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))]
            for kind, group in itertools.groupby(items, itemgetter(0)):
                values = [value for _, value in group]
                if kind == "flush":
                    for done in values:
                        done.set()
                else:
                    self._send(kind, values[-1] if kind == "status" else "".join(values))


class CarriedStream:
    """Replaces `sys.stdout` or `sys.stderr`, and passes what is written to a `LogForwarder`."""

    def __init__(self, forwarder: LogForwarder, name: str, stream: TextIO) -> None:
        self._forwarder, self._name, self._stream = forwarder, name, stream

    def write(self, text: str) -> int:
        if text:
            self._forwarder.take(self._name, text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
