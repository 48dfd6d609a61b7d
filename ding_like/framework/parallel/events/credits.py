"""Limits the bytes of events that each receiver has yet to handle, by making the sender wait."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from ding_like.errors import RunError
from ding_like.system.activity import board

WINDOW_BYTES = 32 * 2**20
OVERDRAFT_BYTES = 2**30
_OVERHEAD_BYTES = 512

Receiver = int | None
"""A node's id, or None for this node."""
Waiting = Callable[[], AbstractContextManager[None]]


def cost(size: int) -> int:
    return size + _OVERHEAD_BYTES


class Credits:
    def __init__(self, listens: Callable[[Receiver], bool]) -> None:
        self._listens = listens
        self._owed: dict[Receiver, int] = defaultdict(int)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self, receiver: Receiver, amount: int, waiting: Waiting | None) -> None:
        """Charge `amount` bytes to the receiver, and wait first if its window is full.

        A listener passes no `waiting` and exceeds the window, since two that waited for each other would deadlock.
        """
        with self._lock:
            if self._owed[receiver] >= WINDOW_BYTES:
                self._await_room(receiver, waiting)
            self._owed[receiver] += amount

    def give(self, receiver: Receiver, amount: int) -> None:
        with self._lock:
            self._owed[receiver] = max(self._owed[receiver] - amount, 0)
            self._changed.notify_all()

    def forgive(self, receiver: Receiver) -> None:
        """Clear what the receiver has yet to handle, because it has left or the run has failed."""
        self.give(receiver, self._owed[receiver])

    def _await_room(self, receiver: Receiver, waiting: Waiting | None) -> None:
        whom = "this node" if receiver is None else f"node {receiver}"
        if waiting is not None:
            board.wait(f"{whom}: its listeners to catch up")
            with waiting():
                self._changed.wait_for(lambda: self._owed[receiver] < WINDOW_BYTES or not self._listens(receiver))
            board.wait(None)
        elif self._owed[receiver] >= OVERDRAFT_BYTES:
            raise RunError(
                f"listeners have sent {whom} over {OVERDRAFT_BYTES:,} bytes of events that it has yet to handle. "
                "Emit from a middleware instead, where the call waits for a slow receiver."
            )
