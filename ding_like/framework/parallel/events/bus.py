"""The event queue of a process, and the thread that calls the events' listeners in order."""

import pickle
import queue
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ding_like.errors import RunError
from ding_like.framework.parallel.events.credits import WINDOW_BYTES, Credits, Receiver, Waiting, cost
from ding_like.framework.parallel.transport.codec import decode
from ding_like.framework.parallel.transport.pickling import Pickled, split
from ding_like.framework.parallel.transport.router import Router
from ding_like.system.activity import board
from ding_like.system.threads import in_thread

HELD_BYTES = 256 * 2**20
_RECEIPT_BYTES = WINDOW_BYTES // 4
_EVENT, _CREDIT = "event", "credit"

Payload = tuple[tuple[Any, ...], dict[str, Any]]


class Owner(Protocol):
    def fail(self, error: BaseException) -> None: ...


@dataclass(eq=False)
class Subscription:
    fn: Callable[..., Any]
    once: bool
    owner: Owner
    shortcut: Callable[[list[Any]], None] | None = None
    """Set by a thread that only waits for the event. The receive thread may then pass it the event's parts directly."""


class Bus:
    """Delivers events. Nodes start at different times, so another node's event is held until it has a listener."""

    def __init__(self, router: Router | None, on_error: Callable[[BaseException], None]) -> None:
        self.router, self.fail = router, on_error
        self.on_deserted: set[Callable[[], None]] = set()
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._lock = threading.Lock()
        self._held: dict[str, deque[tuple[list[Any], int]]] = {}
        self._held_bytes: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._handled: dict[int, int] = defaultdict(int)
        self._queued = self._dequeued = 0  # counts of other nodes' events; only one thread writes each
        self._credits = Credits(self._listens)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.later = self._jobs.put
        self._thread = in_thread("events", self._work)
        if router is not None:
            router.subscribers[_EVENT] = self._received
            router.subscribers[_CREDIT] = lambda node, frame: self._credits.give(node, decode(frame))
            router.on_leave = self._left

    @property
    def in_listener(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def send(self, frame: Pickled, waiting: Waiting) -> None:
        if self.router is not None:
            for node in self.router.peers:
                self._credits.take(node, cost(frame.size), None if self.in_listener else waiting)
                self.router.send_frame(node, _EVENT, frame)

    def deliver(self, name: str, owner: Owner, event: Pickled | Payload, waiting: Waiting) -> bool:
        """Queue the event for the listeners that `owner` now has in this process. Return True if there are any."""
        if subscriptions := self._claim(name, owner):
            amount = cost(event.size if isinstance(event, Pickled) else 0)
            self._credits.take(None, amount, None if self.in_listener else waiting)
            payload = load(event.copied()) if isinstance(event, Pickled) else event
            self.later(partial(self._call, subscriptions, payload))
            self.later(partial(self._credits.give, None, amount))
        return bool(subscriptions)

    def holds(self, name: str) -> bool:
        return name in self._held

    def subscribe(self, name: str, subscription: Subscription) -> None:
        with self._lock:
            self._subscriptions.setdefault(name, []).append(subscription)
            if name in self._held:
                self.later(partial(self._release, name))

    def unsubscribe(self, matches: Callable[[str, Subscription], bool], name: str | None = None) -> bool:
        """Remove the subscriptions that match, and return True if there were any."""
        found = False
        with self._lock:
            for key in list(self._subscriptions) if name is None else [name]:
                before = self._subscriptions.get(key, [])
                self._keep(key, after := [it for it in before if not matches(key, it)])
                found |= len(after) < len(before)
        return found

    def _listens(self, receiver: Receiver) -> bool:
        return receiver is None or (
            self.router is not None and not self.router.failure and receiver in self.router.peers
        )

    def _left(self, node: int) -> None:
        self._credits.forgive(node)
        if self.router is not None and (self.router.failure or self.router.deserted):
            for callback in list(self.on_deserted):
                callback()

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except BaseException as error:
                self.fail(error)

    def _received(self, node: int, frame: memoryview) -> None:
        """Take an event on the receive thread. If no event is queued, the shortcut saves waking another thread."""
        parts, amount = split(frame), cost(len(frame))
        name = str(parts[0], "utf-8")
        if self._queued == self._dequeued and self._handled[node] + amount < _RECEIPT_BYTES:
            with self._lock:
                only = self._subscriptions.get(name, ())
                if len(only) == 1 and only[0].shortcut and name not in self._held and name not in self._dropped:
                    del self._subscriptions[name]
                    self._handled[node] += amount
                    only[0].shortcut(parts)
                    board.move()
                    return
        self._queued += 1
        self.later(partial(self._arrived, node, name, parts, amount))

    def _arrived(self, node: int, name: str, parts: list[Any], amount: int) -> None:
        if name not in self._held and (subscriptions := self._claim(name, None)):
            self._hand_over(name, parts, subscriptions)
        else:
            self._hold(name, parts, amount)
        self._handled[node] += amount
        if self._handled[node] >= _RECEIPT_BYTES and self.router is not None:
            with suppress(RunError):
                self.router.send(node, _CREDIT, self._handled.pop(node))
        self._dequeued += 1

    def _hold(self, name: str, parts: list[Any], amount: int) -> None:
        with self._lock:
            self._held.setdefault(name, deque()).append((parts, amount))
        self._held_bytes[name] += amount
        self._release(name)
        while self._held_bytes.total() > HELD_BYTES:
            largest = max(self._held_bytes, key=self._held_bytes.__getitem__)
            self._dropped[largest] += 1
            self._take_held(largest)

    def _release(self, name: str) -> None:
        while name in self._held and (subscriptions := self._claim(name, None)):
            self._hand_over(name, self._take_held(name), subscriptions)

    def _hand_over(self, name: str, parts: list[Any], subscriptions: list[Subscription]) -> None:
        try:
            if name in self._dropped:
                raise RunError(
                    f"{self._dropped.pop(name)} events {name.partition(':')[2]!r} were dropped, because over "
                    f"{HELD_BYTES:,} bytes came before anything listened. Call `on` earlier."
                )
            payload = load(parts)
        except Exception as error:
            subscriptions[0].owner.fail(error)
        else:
            self._call(subscriptions, payload)

    def _take_held(self, name: str) -> list[Any]:
        with self._lock:
            parts, amount = self._held[name].popleft()
            self._held_bytes[name] -= amount
            if not self._held[name]:
                del self._held[name], self._held_bytes[name]
        return parts

    def _claim(self, name: str, owner: Owner | None) -> list[Subscription]:
        with self._lock:
            every = self._subscriptions.get(name, [])
            claimed = [it for it in every if owner is None or it.owner is owner]
            self._keep(name, [it for it in every if not (it.once and it in claimed)])
        return claimed

    def _keep(self, name: str, subscriptions: list[Subscription]) -> None:
        if subscriptions:
            self._subscriptions[name] = subscriptions
        else:
            self._subscriptions.pop(name, None)

    def _call(self, subscriptions: list[Subscription], payload: Payload) -> None:
        board.move()
        for subscription in subscriptions:
            try:
                subscription.fn(*payload[0], **payload[1])
            except BaseException as error:
                subscription.owner.fail(error)


def load(parts: list[Any]) -> Payload:
    payload: Payload = pickle.loads(parts[1], buffers=parts[2:])
    return payload
