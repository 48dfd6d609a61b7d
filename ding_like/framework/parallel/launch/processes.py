"""Starts and ends node processes with mpire. Every use of mpire's and multiprocessing's private parts is here."""

import multiprocessing
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.synchronize import SemLock
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
from mpire.pool import WorkerPool

from ding_like.errors import UsageError
from ding_like.system.orphan_cleanup import OrphanCleanup, unlink_semaphore
from ding_like.system.process_marks import kill_marked, new_mark, set_mark
from ding_like.system.signals import STOP_SIGNALS

_SERVER: Any = forkserver._forkserver
_TRACKER: Any = resource_tracker._resource_tracker
_FINALIZERS: dict[Any, Any] = util._finalizer_registry  # type: ignore[attr-defined]
_TRACKER_EXIT_S = 1.0
_MAX_TEMP_DIR_BYTES = 64  # a Unix socket's path holds at most 107 bytes
SERVER_DIED = "the process that imports its libraries died. If no error is above, it crashed or ran out of memory."
_owning_server = threading.Lock()
_using_tracker: list[bool] = []
"""For each launch in progress, True if one of our launches started the resource tracker."""
_starting = threading.Lock()


class NodeProcess(WorkerPool):
    """A pool of one worker, which runs one task and exits."""

    def __init__(self, start_method: str, shared: object) -> None:
        super().__init__(1, daemon=False, start_method=start_method, shared_objects=shared)

    # mpire's watchers poll, miss a worker that dies while starting, and race with the launcher for its exit code.
    def _unexpected_death_handler(self) -> None: ...
    def _timeout_handler(self) -> None: ...
    def _restart_handler(self) -> None: ...

    def _results_handler(self) -> None:
        with suppress(EOFError, OSError):
            super()._results_handler()

    def start(self, fn: Callable[..., None], *args: Any) -> None:
        self.apply_async(fn, args)
        self._worker_comms.insert_poison_pill()

    @property
    def process(self) -> Any:
        return self._workers[0]

    def release(self) -> None:
        """Free the dead worker's queues and thread. `terminate()` would start helper processes, and can hang."""
        comms: Any = self._worker_comms
        if self._results_handler_thread is not None:
            # mpire's poison pill is not used: it needs the queue's lock, which a killed worker may still hold.
            comms._results_queue._writer.close()
            self._results_handler_thread.join(0.5)
        for pipe in filter(None, [*comms._task_queues, comms._results_queue]):
            pipe.cancel_join_thread()
            pipe.close()


class Starter:
    """Starts nodes from a fork server that has imported `preload`, or spawns them where that is not possible."""

    def __init__(self, preload: Sequence[str], import_script: bool, cleanup: ExitStack) -> None:
        self._preload = [*preload, f"{__package__}.preloaded"]
        self.orphan_cleanup = OrphanCleanup(new_mark())
        cleanup.callback(self.orphan_cleanup.dismiss)
        usual = tempfile.gettempdir()
        parent = usual if len(usual.encode()) <= _MAX_TEMP_DIR_BYTES else "/tmp"
        self.folder = Path(parent, f"ditask-{secrets.token_urlsafe(6)}")
        """A private folder for sockets and other small files."""
        self.orphan_cleanup.watch_folder(self.folder)  # before mkdir, so that a kill cannot leak the folder
        self.folder.mkdir(0o700)
        cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._import_script = import_script and script_is_a_file()
        self._semaphores: list[str] = []
        with _starting:
            _using_tracker.append(_using_tracker[0] if _using_tracker else _TRACKER._fd is None)
        # A process has only one fork server. If it is already running, it is not ours and has a stale environment.
        wanted = sys.platform == "linux" and os.environ.get("DITASK_START_METHOD") != "spawn"
        forks = wanted and _SERVER._forkserver_pid is None and _owning_server.acquire(blocking=False)
        self._method = "forkserver" if forks else "spawn"
        cleanup.callback(self._close)

    def start(self, shared: object, fn: Callable[..., None], *args: Any) -> NodeProcess:
        """Start a node. Call this off the main thread: on it, mpire would ignore SIGINT during the start."""
        with self._ready_to_start():
            node = NodeProcess(self._method, shared)
            node.start(fn, *args)
            _unlist(node.process)
            return node

    def start_plain(self, fn: Callable[..., None], *args: Any) -> Any:
        """Start a process that is no node. It has the stop signals blocked."""
        with self._ready_to_start():
            context: Any = multiprocessing.get_context(self._method)
            (process := context.Process(target=fn, args=args)).start()
            _unlist(process)
            return process

    @contextmanager
    def _ready_to_start(self) -> Iterator[None]:
        with _starting, ExitStack() as stack:
            if sys.platform != "win32":
                # Children inherit this, so a signal during their imports waits until a node has its own handlers.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                with _on_our_path(resource_tracker):
                    resource_tracker.ensure_running()
                signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # ensure_running has unblocked some
                stack.enter_context(self._owning_semaphores())
            if not self._import_script:
                # A script under this name is not imported again by the children.
                stack.enter_context(_replaced(vars(sys.modules["__main__"]), "__spec__", ModuleSpec("__main__", None)))
            if self._method == "forkserver":
                stack.enter_context(_replaced(vars(_SERVER), "_preload_modules", self._preload))
                stack.enter_context(_on_our_path(forkserver, "import gc; gc.disable(); "))
                config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
                with _replaced(config, "tempdir", str(self.folder)):  # for the server's socket
                    forkserver.ensure_running()
                set_mark(self.orphan_cleanup.mark.run, _SERVER._forkserver_pid)
                self.orphan_cleanup.watch_process(_SERVER._forkserver_pid)
            yield

    def unlink_semaphores(self) -> None:
        """Unlink mpire's semaphores so that no kind of death leaks them. Every node must have opened them first."""
        while self._semaphores:
            unlink_semaphore(self._semaphores.pop())

    def stop_server(self) -> None:
        """Kill the fork server. This also ends a `start()` that is waiting for the server's imports."""
        if self._method == "forkserver" and _SERVER._forkserver_pid is not None:
            with suppress(ProcessLookupError):
                os.kill(_SERVER._forkserver_pid, signal.SIGKILL)

    def _close(self) -> None:
        """End what the nodes have started, and the helpers that multiprocessing would keep until this process exits."""
        self.unlink_semaphores()
        if self._method == "forkserver":
            self.stop_server()
            with suppress(FileNotFoundError):
                _SERVER._stop()
            _owning_server.release()
        kill_marked(self.orphan_cleanup.mark)
        with _starting:
            if _using_tracker.pop() and not _using_tracker and _TRACKER._pid is not None:
                # The tracker frees dead nodes' shared memory, but only once no process can still use it.
                late = threading.Timer(_TRACKER_EXIT_S, _kill, [psutil.Process(_TRACKER._pid)])
                late.start()
                _TRACKER._stop()
                late.cancel()

    @contextmanager
    def _owning_semaphores(self) -> Iterator[None]:
        """Register this thread's semaphores with `OrphanCleanup`: the resource tracker may die with the launcher."""
        thread, known = threading.get_ident(), set(_FINALIZERS)
        make_name, register = vars(SemLock)["_make_name"], resource_tracker.register

        def make_known_name() -> str:
            name: str = make_name()
            if threading.get_ident() == thread:
                self.orphan_cleanup.watch_semaphore(name)
                self._semaphores.append(name)
            return name

        def register_others(name: str, kind: str) -> None:
            if threading.get_ident() != thread:
                register(name, kind)

        SemLock._make_name = staticmethod(make_known_name)  # type: ignore[attr-defined]
        try:
            with _replaced(vars(resource_tracker), "register", register_others):
                yield
        finally:
            self.orphan_cleanup.semaphores_are_made()
            SemLock._make_name = make_name  # type: ignore[attr-defined]
            for key, finalizer in list(_FINALIZERS.items()):
                is_semaphore = finalizer._callback is SemLock._cleanup  # type: ignore[attr-defined]
                if key not in known and is_semaphore and finalizer._args[0] in self._semaphores:
                    finalizer.cancel()


def _unlist(process: object) -> None:
    """Starting a process in any thread polls the listed children, which might consume this one's exit code."""
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.kill()


def _on_our_path(helper: ModuleType, prelude: str = "") -> AbstractContextManager[None]:
    """Make the `helper` module start its process with our `sys.path`, or it might import other copies of modules.

    PYTHONPATH is not used: changing the environment can make a process start in another thread fail with EFAULT.
    """

    def spawn(python: Any, command: list[Any], descriptors: Sequence[int]) -> int:
        program = command.index("-c") + 1
        command[program] = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; {prelude}{command[program]}"
        return util.spawnv_passfds(python, command, descriptors)

    return _replaced(vars(helper), "util", SimpleNamespace(**vars(util) | {"spawnv_passfds": spawn}))


def script_is_a_file() -> bool:
    """True if `__main__` has a file that nodes can import. A REPL or a notebook has none."""
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").is_file()


def refuse_launch_on_import() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UsageError("each node imports the script again, so launch under `if __name__ == '__main__':`")


@contextmanager
def _replaced(namespace: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    before = {key: namespace[key]} if key in namespace else {}
    namespace[key] = value
    try:
        yield
    finally:
        namespace.update(before) if before else namespace.pop(key)
