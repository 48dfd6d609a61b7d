"""Publishes what a node is doing in a small mapped file, which its launcher can read even if it is frozen or dead."""

import mmap
import struct
import weakref
from collections import defaultdict
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

TEXT_BYTES = 200
_LAYOUT = struct.Struct(f"<5Q?{TEXT_BYTES}s{TEXT_BYTES}s")
_BEATS, _MOVES, _ENV_CALLS, _ENV_LIMIT, _SIGNALS = range(5)
_CLOSING, _RUNNING, _WAITING = 40, 41, 41 + TEXT_BYTES
_NOTHING = bytes(TEXT_BYTES)
WAITING, IN_RUNTIME = "waiting", ""
"""The labels for time that a node spends outside any middleware's own work. The first may go on with whom for."""

GRACE_S = 3.0
"""How long a node may take to stop once it is told to."""
CLOSING_GRACE_S = 60.0
"""How long a node may take to stop while it is in a middleware's `close()`."""


class Activity(NamedTuple):
    beats: int = 0
    moves: int = 0
    env_calls: int = 0
    env_limit_ms: int = 0
    """While an env that is watched runs in this process, how long it may take. Else 0."""
    signals: int = 0
    closing: bool = False
    running: str = ""
    waiting: str = ""

    @property
    def grace_s(self) -> float:
        return CLOSING_GRACE_S if self.closing else GRACE_S

    def __str__(self) -> str:
        if not self.waiting:
            return f"is in {self.running or 'main, outside any middleware'}"
        return f"waits for {self.waiting}" + (f", in {self.running}" if self.running else "")


def read_activity(path: Path) -> Activity:
    return _parse(path.read_bytes() if path.exists() else b"")


def _parse(content: bytes) -> Activity:
    if len(content) != _LAYOUT.size:
        return Activity()
    *numbers, running, waiting = _LAYOUT.unpack(content)
    return Activity(*numbers)._replace(running=_text(running), waiting=_text(waiting))


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")


def describe_time(label: str) -> str:
    """A key of `board.spent()`, for a table."""
    return (
        "the runtime: messages, metrics and merging" if label == IN_RUNTIME else label.removeprefix("the middleware ")
    )


def label(text: str) -> bytes:
    return text.encode(errors="replace")[:TEXT_BYTES].ljust(TEXT_BYTES, b"\0")


class _Board:
    """Records this process's activity. No other process can read it until `publish` is called."""

    def __init__(self) -> None:
        self._use(bytearray(_LAYOUT.size))
        self._counters: list[tuple[weakref.ref[object], str]] = []
        self._counted: list[object] = []
        self.start_timing()

    @property
    def activity(self) -> Activity:
        return _parse(bytes(self._bytes))

    def start_timing(self) -> None:
        self._spent: defaultdict[bytes, float] = defaultdict(float)
        self._payer, self._since = self._running, perf_counter()

    def spent(self) -> dict[str, float]:
        """Return each middleware's seconds since `start_timing`, without the time of any middleware that it calls."""
        spent = self._spent.copy()
        spent[self._payer] += perf_counter() - self._since
        return {_text(name): seconds for name, seconds in spent.items()}

    def publish(self, path: Path) -> None:
        with path.open("w+b") as file:
            file.truncate(_LAYOUT.size)
            self._use(mmap.mmap(file.fileno(), _LAYOUT.size))

    def share_with_fork(self) -> None:
        self._use(mmap.mmap(-1, _LAYOUT.size))

    def _use(self, memory: bytearray | mmap.mmap) -> None:
        self._bytes, self._running = memoryview(memory), _NOTHING
        self._counts = self._bytes[:_CLOSING].cast("Q")

    def beat(self) -> None:
        self._counts[_BEATS] += 1
        counted = [getattr(owner(), name, None) for owner, name in self._counters]
        if counted != self._counted:
            self._counted = counted
            self.move()

    def follow(self, owner: object, counter: str) -> None:
        """Count changes of `owner`'s attribute `counter` as progress. Only the heartbeat pays for reading it."""
        others = [(it, name) for it, name in self._counters if it() is not None and it() is not owner]
        self._counters = [*others, (weakref.ref(owner), counter)]

    def move(self) -> None:
        self._counts[_MOVES] += 1

    def call_env(self, limit_ms: int) -> None:
        """Record that an env's call begins, or with 0 that the last has ended."""
        counts = self._counts
        counts[_ENV_CALLS] += 1
        counts[_ENV_LIMIT] = limit_ms

    def count_signal(self) -> None:
        self._counts[_SIGNALS] += 1

    def run(self, middleware: bytes) -> bytes:
        """Record that this middleware is now running, and return the previous label."""
        before = self._running
        self._bytes[_RUNNING:_WAITING] = self._running = middleware
        self._counts[_MOVES] += 1
        now = perf_counter()  # `_charge` without the call, since even a short iteration comes here twenty times
        self._spent[self._payer] += now - self._since
        self._payer, self._since = middleware, now
        return before

    def wait(self, awaited: str | None) -> None:
        """Record that a wait for "whom: what" begins, or with None that it has ended."""
        self._bytes[_WAITING:] = _NOTHING if awaited is None else label(awaited)
        if awaited is None:
            self._charge(self._running)
        else:
            whom, is_named, _ = awaited.partition(": ")
            self._charge((f"{WAITING} for {whom}" if is_named else WAITING).encode(errors="replace"))
        self._counts[_MOVES] += 1

    def close(self, closing: bool) -> None:
        self._bytes[_CLOSING] = closing

    def _charge(self, payer: bytes) -> None:
        now = perf_counter()
        self._spent[self._payer] += now - self._since
        self._payer, self._since = payer, now


board = _Board()
