"""Queues messages between the receive thread and their reader."""

import queue
import threading
from collections import defaultdict
from functools import partial

from ding_like.system.clock import Deadline

Item = memoryview | BaseException


class Mailbox:
    """One sender's messages, in a queue for each channel. Once the sender is gone, an empty queue returns why."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, queue.SimpleQueue[Item]] = defaultdict(queue.SimpleQueue)
        self._end: BaseException | None = None

    def put(self, channel: str, body: memoryview) -> None:
        with self._lock:
            self._queues[channel].put(body)

    def get(self, channel: str, deadline: Deadline | None) -> Item:
        """Return the channel's next message, or why the sender is gone. Raise `queue.Empty` at the deadline."""
        with self._lock:
            waiting = self._queues[channel]
            if self._end is not None and waiting.empty():
                return self._end
        return waiting.get() if deadline is None else deadline.get(partial(waiting.get, True))

    def end(self, reason: BaseException) -> None:
        with self._lock:
            if self._end is None:
                self._end = reason
                for waiting in self._queues.values():
                    waiting.put(reason)
