"""The pipe between a node and its launcher. It carries `(kind, value)` pairs, and closes if the launcher dies.

The node sends "listening", "attached", "running", "joined", "folder", "call", "ended", "profile" and "signal", and
finally "returned", "interrupted" or "failed". A `LogForwarder` sends "log", "status", "stdout" and "stderr".
The launcher sends "folder", "answer", "left", "interrupt" and "exit".
"""

import _thread
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ding_like.errors import PeerLost
from ding_like.framework.parallel.launch.settings import beat_period
from ding_like.framework.parallel.transport.router import Router
from ding_like.system.activity import board
from ding_like.system.finalizers import outlasting_finalizers
from ding_like.system.interrupts import raise_interrupted
from ding_like.system.signals import STOP_SIGNALS, take_signals
from ding_like.system.threads import in_thread

ANSWERED = ("running", "joined", "ended", "profile", "folder")
"""The messages that `tell_launcher` sends."""


class Running(NamedTuple):
    """What a node reports to its launcher when it calls `task.run()`."""

    can_resume: bool
    is_first_call: bool


class Joined(NamedTuple):
    """What a node reports to its launcher when it joins a pipeline with role tags."""

    roles: list[str]
    replaceable: bool
    all_roles: list[str] | None
    """From the lead, the roles of the whole pipeline."""


class ControlPipe:
    def __init__(self, connection: Connection, heartbeat_timeout: float) -> None:
        self.router: Router | None = None
        self.dismissed = threading.Event()
        self.on_folder: Callable[[str | None], object] = lambda path: None
        self._connection, self._heartbeat_timeout = connection, heartbeat_timeout
        self._in_main = self._signalled = False
        self._outside_main = threading.Event()
        self._outside_main.set()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._send_lock = threading.Lock()
        self._inherited = {signum: signal.getsignal(signum) for signum in STOP_SIGNALS}

    def __getstate__(self) -> tuple[Connection, float]:
        return self._connection, self._heartbeat_timeout

    def __setstate__(self, state: tuple[Connection, float]) -> None:
        # Start listening while unpickling, which a node does first. Otherwise a launcher killed early would orphan it.
        global _pipe
        ControlPipe.__init__(self, *state)
        _pipe = self
        in_thread("launcher", self._listen)

    def send(self, kind: str, value: Any = None) -> None:
        with self._send_lock, suppress(OSError):
            self._connection.send((kind, value))

    def ask(self, kind: str, value: Any) -> Any:
        self.send(kind, value)
        answer = None if self.dismissed.is_set() else self._answers.get()
        if self.dismissed.is_set():
            raise run_ended()
        return answer

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside the block, the first stop signal, or the launcher's order to stop, raises an exception."""
        for signum, handler in self._inherited.items():  # mpire replaced these handlers, even SIGHUP's under `nohup`
            is_needed = signum in (signal.SIGINT, signal.SIGTERM)
            signal.signal(signum, self._on_signal if is_needed else handler or signal.SIG_DFL)
        take_signals(self._on_signal)
        self._outside_main.clear()
        try:
            self._in_main = True
            if self._signalled:
                self._on_signal(signal.SIGTERM, None)
            yield
        finally:
            self._in_main = False
            self._outside_main.set()

    @outlasting_finalizers
    def _on_signal(self, signum: int, frame: object) -> None:
        if self._in_main:
            self._in_main = False
            if self.dismissed.is_set():
                raise Dismissed
            raise_interrupted(signum, frame)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                board.beat()
                if self._connection.poll(beat_period(self._heartbeat_timeout)):
                    self._obey(*self._connection.recv())
                elif self._signalled and signal.getsignal(signal.SIGTERM) == self._on_signal:
                    self._signal_main()  # repeat: a signal just before a blocking call does not wake the call
        self._dismiss()
        self._outside_main.wait()  # `OrphanCleanup` ends a main that does not stop
        os._exit(1)

    def _obey(self, kind: str, value: Any) -> None:
        match kind:
            case "answer":
                self._answers.put(value)
            case "folder":
                self.on_folder(value)
            case "left" if self.router is not None:
                self.router.drop_guest(value)
            case "interrupt":
                self._signal_main()
            case "exit":
                self._dismiss()

    def _dismiss(self) -> None:
        if not self.dismissed.is_set():
            self.dismissed.set()
            if self.router is not None:
                self.router.close(run_ended())
            self._answers.put(None)
            self._signal_main()

    def _signal_main(self) -> None:
        self._signalled = True
        if not self._in_main:
            return
        if sys.platform == "win32":
            _thread.interrupt_main(signal.SIGTERM)
        else:  # unlike interrupt_main, this also wakes a sleep or a lock
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class Dismissed(BaseException):
    """Ends `main` because the run has failed elsewhere. `except Exception` does not catch it."""


def run_ended() -> PeerLost:
    return PeerLost("the launcher ended the run")


_pipe: ControlPipe | None = None
_parent: Connection | None = None


def report_through(connection: Connection) -> None:
    """In a run of one process, send what `tell_launcher` gets to the parent that waits for it."""
    global _parent
    _parent = connection


def call_launcher(value: Any) -> Any:
    """Hand `value` to the launcher's callback, and wait until that has returned."""
    assert _pipe is not None
    return _pipe.ask("call", value)


def pass_signal_on(signum: int) -> None:
    """Report a stop signal to the launcher. A node does this if it cannot stop before the lead does."""
    if _pipe is not None:
        _pipe.send("signal", int(signum))


def tell_launcher(kind: str, value: Any) -> None:
    """Send a message, and block until the launcher acknowledges it.

    Messages from different nodes can arrive out of order, so its consequences could otherwise be reported first.
    """
    if _parent is not None:
        with suppress(OSError):
            _parent.send((kind, value))
    if _pipe is not None:
        with suppress(PeerLost):
            _pipe.ask(kind, value)
