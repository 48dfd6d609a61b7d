"""The life of one node process, and its line to the launcher.

The node sends `(kind, value)` pairs: "started", "folder", "call", and at last "returned", "interrupted" or "failed".
The launcher sends "answer", "interrupt" and "exit". When the line closes, the launcher is dead.
"""

import _thread
import faulthandler
import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from ding_like import tensors
from ding_like.errors import PeerLost
from ding_like.framework.interrupts import Interrupted
from ding_like.framework.parallel.pickling import dumps
from ding_like.framework.parallel.reports import Failure
from ding_like.framework.parallel.router import Router, using_router
from ding_like.run.options import RunOptions, using_options

GRACE_S = 3.0
"""How long a node may take to clean up once it is told to exit."""


@dataclass(frozen=True)
class NodeSpec:
    node_id: int
    size: int
    folder: Path
    topology: str
    start_timeout: float
    options: RunOptions
    main: bytes

    @property
    def addresses(self) -> list[str]:
        return [f"ipc://{self.folder / str(node)}" for node in range(self.size)]

    @property
    def crash_file(self) -> Path:
        return self.folder / f"{self.node_id}.crash"


class LauncherLine:
    def __init__(self, connection: Connection, folder: Path) -> None:
        self.router: Router | None = None
        self.dismissed = threading.Event()
        self._signalled = False
        self._connection, self._folder = connection, folder
        self._in_main = False
        self._main_ended = threading.Event()
        self._answers = threading.Semaphore(0)
        self._send_lock = threading.Lock()

    def __setstate__(self, state: tuple[Connection, Path]) -> None:
        # Unpickling is the first thing that a node does. Any later, and a launcher killed meanwhile would orphan it.
        LauncherLine.__init__(self, *state)
        threading.Thread(target=self._listen, name="ding_like-launcher", daemon=True).start()

    def __getstate__(self) -> tuple[Connection, Path]:
        return self._connection, self._folder

    def send(self, kind: str, value: Any = None) -> None:
        with self._send_lock, suppress(OSError):
            self._connection.send((kind, value))

    def call(self, value: Any) -> None:
        self.send("call", value)
        self._answers.acquire()
        if self.dismissed.is_set():
            raise _run_ended()

    def run(self, spec: NodeSpec) -> tuple[str, Any]:
        """Run `main` so that one signal, or one word from the launcher, ends it."""
        try:
            try:
                signal.signal(signal.SIGTERM, self._on_signal)
                self.router = Router(spec.node_id, spec.addresses, spec.topology, spec.start_timeout)
                self._in_main = True
                if self._signalled:
                    self._on_signal(signal.SIGTERM, None)
                self.router.shake_hands()
                with using_router(self.router), using_options(spec.options):
                    main, args, kwargs = pickle.loads(spec.main)
                    result = main(*args, **kwargs)
            finally:
                self._in_main = False
                self._main_ended.set()
            return "returned", dumps(result, f"what main returned on node {spec.node_id}")
        except Interrupted:
            return "interrupted", None
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                return "returned", pickle.dumps(None)
            return "failed", Failure.of(error, spec.node_id)

    def _on_signal(self, signum: int, frame: object) -> None:
        if self._in_main:
            self._in_main = False
            raise _run_ended() if self.dismissed.is_set() else Interrupted(signum)

    def _listen(self) -> None:
        try:
            while True:
                word = self._connection.recv()
                if word == "answer":
                    self._answers.release()
                elif word == "interrupt":
                    self._signal_main()
                else:
                    self._dismiss()
        except (EOFError, OSError):
            self._dismiss()
            if self.router is not None:
                self._main_ended.wait(GRACE_S)
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(1)

    def _dismiss(self) -> None:
        if self.router is not None:
            self.router.close(_run_ended())
        self.dismissed.set()
        self._answers.release()
        self._signal_main()

    def _signal_main(self) -> None:
        self._signalled = True
        if not self._in_main:
            return
        if sys.platform == "win32":
            _thread.interrupt_main(signal.SIGTERM)
        else:  # unlike interrupt_main, this also wakes a sleep or a lock
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


_line: LauncherLine | None = None


def run_node(line: LauncherLine, spec: NodeSpec) -> None:
    """mpire's task. It never raises: mpire hangs on an exception that it cannot pickle."""
    global _line
    _line = line
    line.send("started")
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # blocked for the start, and ignored by now
    faulthandler.enable(spec.crash_file.open("w"), all_threads=False)
    _draw_own_seeds()

    kind, value = line.run(spec)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    line.send(kind, value)
    if line.router is not None and kind != "failed":
        line.router.say_goodbye(signal.SIGTERM.value if kind == "interrupted" else None)
    line.dismissed.wait()
    if line.router is not None:
        line.router.close(_run_ended())


def call_launcher(value: Any) -> None:
    """Hand `value` to the launcher's callback, and wait until that has returned."""
    assert _line is not None
    _line.call(value)


def tell_launcher_of_folder(path: str) -> None:
    """So that it can mark the run as failed if the lead dies."""
    if _line is not None:
        _line.send("folder", path)


def _draw_own_seeds() -> None:
    # Children of the fork server would all draw the same numbers.
    np.random.seed()
    if "torch" in sys.modules:
        tensors.torch_module().default_generator.seed()


def _run_ended() -> PeerLost:
    return PeerLost("the launcher ended the run")
