"""Emits events, listens for them and waits for them. The task and the router each have their own event names."""

import fnmatch
import logging
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.parallel.events.bus import Bus, Payload, Subscription, load
from ding_like.framework.parallel.events.credits import Waiting
from ding_like.framework.parallel.transport.pickling import Pickled
from ding_like.system.activity import board
from ding_like.system.clock import Deadline

_OVER: Any = object()
_bus: Bus | None = None
_making_bus = threading.Lock()


def install_bus(bus: Bus) -> None:
    global _bus
    _bus = bus


def current_bus() -> Bus:
    """Return the node's bus. A process that is not a node gets a local bus on first use."""
    global _bus
    with _making_bus:
        _bus = _bus or Bus(
            None, lambda error: logging.getLogger("ding_like").error("A listener failed.", exc_info=error)
        )
    return _bus


class Events:
    def __init__(
        self, space: str, on_error: Callable[[BaseException], None] | None = None, waiting: Waiting = nullcontext
    ) -> None:
        """`space` is the prefix of the event names. The context `waiting` is entered around each wait."""
        self._bus, self._space, self._waiting = current_bus(), f"{space}:", waiting
        self._on_error = on_error or self._bus.fail
        self._waits: set[queue.SimpleQueue[Payload | None]] = set()
        self._endings = self._keeping = 0
        self._own: dict[str, Pickled | Payload] = {}
        self._bus.on_deserted.add(self.wake)

    @property
    def ended(self) -> bool:
        """True if waits should no longer block for new events."""
        router = self._bus.router
        return self._endings > 0 or (router is not None and (router.deserted or router.failure is not None))

    def emit(self, event: str, args: tuple[Any, ...], kwargs: dict[str, Any], local: bool, remote: bool) -> None:
        name = self._name(event)
        # Pickle even in a single process, so that a payload which cannot be sent fails there too.
        frame = Pickled(name, args, kwargs, f"the event {event!r}") if remote else None
        if frame is not None:
            self._bus.send(frame, self._waiting)
        if local:
            own = frame or (args, kwargs)
            if self._keeping and not (self._bus.router and self._bus.router.peers):
                self._own[name] = own
            if self._bus.deliver(name, self, own, self._waiting):
                self._own.pop(name, None)

    def keep_own(self, keep: bool) -> None:
        """Start or stop keeping local events that have no listener.

        When middleware run concurrently in a single process, one may emit an event before another waits for it.
        """
        self._keeping += 1 if keep else -1
        if not self._keeping:
            self._own.clear()

    def on(self, event: str, fn: Callable[..., Any], once: bool = False) -> None:
        if not callable(fn):
            raise UsageError(f"a listener for {event!r} must be callable, but is {fn!r}")
        self._bus.subscribe(self._name(event), Subscription(fn, once, self))

    def off(self, pattern: str, fn: Callable[..., Any] | None = None) -> None:
        glob = self._name(pattern)
        self._bus.unsubscribe(
            lambda name, it: (
                it.owner is self and (name == glob or fnmatch.fnmatchcase(name, glob)) and fn in (None, it.fn)
            )
        )

    def wait_for(self, event: str, timeout: float) -> Payload | None:
        if self._bus.in_listener:
            raise UsageError(f"a listener cannot wait for {event!r}: no event is delivered until it returns")
        name, arrived = self._name(event), queue.SimpleQueue[Any]()
        subscription = Subscription(lambda *args, **kwargs: arrived.put((args, kwargs)), True, self, arrived.put)
        self._waits.add(arrived)
        self._bus.subscribe(name, subscription)
        if (own := self._own.pop(name, None)) is not None:
            self._bus.deliver(name, self, own, self._waiting)
        if self.ended:
            self.wake()
        if timeout != math.inf and self._bus.holds(name):  # an event that is already here beats any time-out
            self._bus.later((released := threading.Event()).set)
            released.wait()
        board.wait(f"the event {event!r}")
        payload = None
        try:
            with suppress(queue.Empty), self._waiting():
                payload = arrived.get() if timeout == math.inf else Deadline(timeout).get(partial(arrived.get, True))
        finally:
            board.wait(None)
            self._waits.remove(arrived)
            claimed = payload is None and not self._bus.unsubscribe(lambda _, it: it is subscription, name)
        if claimed:  # an event arrived just as the wait ended, and must not be lost
            self._bus.later(partial(arrived.put, _OVER))
            payload = next(filter(None, iter(arrived.get, _OVER)), None)
        return load(payload) if isinstance(payload, list) else payload

    def end_waits(self) -> None:
        """Stop waits from blocking. From now on a wait returns an event that has already arrived, or None."""
        self._endings += 1
        self.wake()

    @contextmanager
    def ending_waits(self) -> Iterator[None]:
        self.end_waits()
        try:
            yield
        finally:
            self._endings -= 1

    def fail(self, error: BaseException) -> None:
        self._on_error(error)
        self.end_waits()

    def close(self, drain: bool) -> None:
        """Remove the listeners. With `drain`, they first get the events that are here already."""
        self.end_waits()
        if drain and not self._bus.in_listener:
            drained = threading.Event()
            self._bus.later(drained.set)
            board.wait("its own listeners to return")
            drained.wait()
            board.wait(None)
        self._bus.unsubscribe(lambda _, it: it.owner is self)
        self._bus.on_deserted.discard(self.wake)

    def wake(self) -> None:
        """End the current waits. This is queued behind the events that have arrived, so a wait may still get one."""
        for arrived in list(self._waits):
            self._bus.later(partial(arrived.put, None))

    def _name(self, event: str) -> str:
        if not isinstance(event, str):
            raise UsageError(f"an event's name is a string, not {event!r}")
        return self._space + event


@cache
def router_events() -> Events:
    return Events("router")


def _forget_bus() -> None:
    """Drop the bus in a forked child, which inherits the object but not its thread."""
    global _bus
    _bus = None
    router_events.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_bus)
