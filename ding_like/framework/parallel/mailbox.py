"""Where messages wait between the receive thread and their reader."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable

from ding_like.framework.parallel.codec import Buffer

Item = Buffer | BaseException


class Mailbox:
    """A queue for each sender and channel. Once a sender is gone, its queues end in the reason."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[tuple[int, str], queue.SimpleQueue[Item]] = defaultdict(queue.SimpleQueue)
        self._ends: dict[int, BaseException] = {}
        self._subscribers: dict[str, Callable[[Buffer], None] | None] = {}

    def put(self, source: int, channel: str, body: Buffer) -> None:
        with self._lock:
            (self._subscribers.get(channel) or self._queues[source, channel].put)(body)

    def get(self, source: int, channel: str, timeout: float | None) -> Item:
        """Raises `queue.Empty` after the time-out."""
        with self._lock:
            waiting = self._queues[source, channel]
            if source in self._ends and waiting.empty():
                return self._ends[source]
        return waiting.get(timeout=timeout)

    def subscribe(self, channel: str, enqueue: Callable[[Buffer], None] | None) -> None:
        """Hand a channel's messages, from every sender and including those that wait, to `enqueue`."""
        with self._lock:
            self._subscribers[channel] = enqueue
            for key in [key for key in self._queues if key[1] == channel and enqueue]:
                waiting = self._queues.pop(key)
                while enqueue and not waiting.empty():
                    if not isinstance(item := waiting.get(), BaseException):
                        enqueue(item)

    def end(self, source: int, reason: BaseException) -> None:
        with self._lock:
            if self._ends.setdefault(source, reason) is reason:
                for (sender, _), waiting in self._queues.items():
                    if sender == source:
                        waiting.put(reason)
