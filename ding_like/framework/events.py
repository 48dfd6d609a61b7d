"""Events, by which the nodes of an untagged pipeline talk."""

import fnmatch
import functools
import math
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_like.errors import UsageError
from ding_like.framework.parallel.codec import Buffer, decode
from ding_like.framework.parallel.pickling import dumps
from ding_like.framework.parallel.router import Router

MAX_HELD = 10_000
MAX_HELD_BYTES = 256 * 2**20
_CHANNEL = "event"

Payload = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class _Listener:
    fn: Callable[..., Any]
    once: bool


class Events:
    """Calls listeners in order, on a thread of its own.

    Nodes start at different times, so another node's event is held until something listens for it. Past the limits
    above, the oldest are dropped.
    """

    def __init__(self, router: Router | None, on_error: Callable[[BaseException], None]) -> None:
        self.ended = False
        self._router, self._on_error = router, on_error
        self._waits: set[queue.SimpleQueue[Payload | None]] = set()
        self._listeners: dict[str, list[_Listener]] = {}
        self._held: deque[tuple[str, Payload, int]] = deque()
        self._held_bytes = 0
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="ding_like-events", daemon=True)
        self._thread.start()
        if router is not None:
            router.subscribe(_CHANNEL, lambda message: self._jobs.put(lambda: self._arrived(message)))

    def emit(self, event: str, payload: Payload, local: bool, remote: bool) -> None:
        if remote and self._router is not None:
            buffers: list[pickle.PickleBuffer] = []
            body = dumps(payload, f"the event {event!r}", buffers.append)
            self._router.broadcast(_CHANNEL, (event, body, [np.frombuffer(part.raw(), np.uint8) for part in buffers]))
        if local and event in self._listeners:
            self._jobs.put(lambda: self._call(self._claim(event), payload))

    def on(self, event: str, fn: Callable[..., Any], once: bool = False) -> None:
        with self._lock:
            self._listeners.setdefault(event, []).append(_Listener(fn, once))
        self._jobs.put(lambda: self._release(event))

    def off(self, pattern: str, fn: Callable[..., Any] | None = None) -> None:
        with self._lock:
            for event, listeners in self._listeners.items():
                if event == pattern or fnmatch.fnmatchcase(event, pattern):
                    listeners[:] = [listener for listener in listeners if fn is not None and listener.fn != fn]

    def wait_for(self, event: str, timeout: float) -> Payload | None:
        if threading.current_thread() is self._thread:
            raise UsageError(f"a listener cannot wait for {event!r}: no event is delivered until it returns")
        arrived: queue.SimpleQueue[Payload | None] = queue.SimpleQueue()

        def listener(*args: Any, **kwargs: Any) -> None:
            arrived.put((args, kwargs))

        self._waits.add(arrived)
        self.on(event, listener, once=True)
        if self.ended:
            self.end_waits()
        try:
            return arrived.get(timeout=None if timeout == math.inf else timeout)
        except queue.Empty:
            self.off(event, listener)
            return None if arrived.empty() else arrived.get()
        finally:
            self._waits.remove(arrived)
            self.off(event, listener)

    def end_waits(self) -> None:
        """From now on a wait gets an event that is here already, or None."""
        self.ended = True
        for arrived in list(self._waits):
            self._jobs.put(functools.partial(arrived.put, None))

    def close(self) -> None:
        """Finish the calls that are due, and take no more."""
        self.end_waits()
        if self._router is not None:
            self._router.subscribe(_CHANNEL, None)
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except BaseException as error:
                self._on_error(error)
                self.end_waits()

    def _arrived(self, message: Buffer) -> None:
        event, body, buffers = decode(message)
        size = message.nbytes
        # Through the hold even if there is a listener, or this event could overtake an earlier one.
        self._held.append((event, pickle.loads(body, buffers=buffers), size))
        self._held_bytes += size
        self._release(event)
        while len(self._held) > MAX_HELD or self._held_bytes > MAX_HELD_BYTES:
            self._held_bytes -= self._held.popleft()[2]

    def _release(self, event: str) -> None:
        while self._listeners.get(event):
            place = next((place for place, held in enumerate(self._held) if held[0] == event), None)
            if place is None or not (listeners := self._claim(event)):
                return
            _, payload, size = self._held[place]
            del self._held[place]
            self._held_bytes -= size
            self._call(listeners, payload)

    def _claim(self, event: str) -> list[_Listener]:
        with self._lock:
            listeners = self._listeners.get(event, [])
            self._listeners[event] = [listener for listener in listeners if not listener.once]
        return listeners

    def _call(self, listeners: list[_Listener], payload: Payload) -> None:
        for listener in listeners:
            listener.fn(*payload[0], **payload[1])
