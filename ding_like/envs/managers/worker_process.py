"""The parent's handle on an env worker process. Every wait for the worker has a time limit."""

import gc
import json
import mmap
import os
import pickle
import signal
import struct
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ding_like.envs.managers import worker_main
from ding_like.envs.managers.protocol import Fault, Phase, Timeouts
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.system.activity import board
from ding_like.system.clock import Deadline
from ding_like.system.message_pipe import MessagePipe
from ding_like.values import tensors

GRACE_S = 1.0
"""How long a worker has to react to an interrupt, and to exit."""
# Not through multiprocessing, whose children import the user's script again, and with it torch.
_PROGRAM = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {worker_main.__name__} import main; main()"
_STACK = "Stack (most recent call first):\n"


class Lost(Exception):
    """The worker is gone. `fault.env` is -1 if no env was to blame."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def request(fn: Callable[..., Any], *args: Any, what: str = "a request to an env") -> bytes:
    return dumps((fn, args), what)


class WorkerProcess:
    def __init__(
        self, timeouts: Timeouts, memory: int | None = None, forked: Callable[[worker_main.Host], Any] | None = None
    ) -> None:
        """Start a fresh interpreter that inherits the file `memory`.

        With `forked`, fork this process instead and run that function as the first request.
        """
        self._timeouts, self._pending, self._asked_at = timeouts, forked is not None, time.monotonic()
        self._look_every_s = min(*timeouts, GRACE_S) / 10
        self._exit_code: int | None = None
        with ExitStack() as held, ExitStack() as theirs:
            self._file = held.enter_context(tempfile.TemporaryFile(buffering=0))
            self._file.write(struct.pack("4d", -1, Phase.IDLE, 0, 0))
            self._status: Any = memoryview(mmap.mmap(self._file.fileno(), worker_main.STATUS_BYTES)).cast("d")
            (requests, asking), (replies, answering) = os.pipe(), os.pipe()
            theirs.callback(os.close, requests)
            theirs.callback(os.close, answering)
            self._line = held.enter_context(closing(MessagePipe(replies, asking, timeouts.start)))
            lifeline, kept = os.pipe()
            theirs.callback(os.close, lifeline)
            held.callback(os.close, kept)
            files = [requests, answering, lifeline, self._file.fileno()]
            if forked is None:
                self.pid, self.memory = _spawn(files, memory)
            else:
                self.pid = _fork(files, [kept, replies, asking], forked)
            self.process = psutil.Process(self.pid)
            self._held: ExitStack | None = held.pop_all()

    def send(self, message: bytes) -> None:
        if self._pending:  # an exception has cut the last wait short, and a late reply must not answer this request
            with suppress(Lost):  # the next `receive` raises it again
                self.receive()
        self._pending, self._asked_at = True, time.monotonic()
        try:
            self._line.send(message)
        except OSError:
            self._end()  # `receive` reports how the worker ended
        except BaseException:
            self.kill()
            raise

    def receive(self) -> Any:
        """The reply, which may be an error."""
        if self._held is not None and not self._line.wait(self._look_every_s):
            self._await_slow_reply()
        try:
            reply = self._line.receive()
        except (EOFError, OSError):
            self._lose()
        except BaseException:  # half a message may be left
            self.kill()
            raise
        self._pending = False
        return pickle.loads(reply) if reply else []

    def abandon(self) -> None:
        """Stop the request in progress, if there is one."""
        if self._pending and self._held is not None:
            self._status[worker_main.CANCELLED] = worker_main.EVERY_CALL
            self._interrupt()
            if not Deadline(GRACE_S).wait(self._line.wait):
                self.kill()
            self._status[worker_main.CANCELLED] = 0

    def dismiss(self) -> None:
        """Let the worker exit by itself, so that its `atexit` functions run. `stop` waits for that."""
        self._line.close()

    def stop(self) -> None:
        try:
            self.dismiss()
            Deadline(GRACE_S).wait(self._has_exited)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kill the worker, and any processes that its envs have started."""
        if self._held is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            with suppress(psutil.NoSuchProcess):  # a fork may not have made its group yet
                self.process.kill()
            Deadline(GRACE_S).wait(self._has_exited)
            self._dump = os.pread(self._file.fileno(), 2**20, worker_main.STATUS_BYTES).decode(errors="replace")
            held, self._held = self._held, None
            held.close()

    def _await_slow_reply(self) -> None:
        """Interrupt an env's call that passes its time-out, and kill the worker if that does not end the call."""
        timed, grace = None, None
        while True:
            if self._has_exited(0):
                self._lose()
            call = phase, began = Phase(int(self._status[worker_main.PHASE])), self._status[worker_main.BEGAN]
            if call != timed:
                timed, grace = call, None
                board.move()
                deadline = Deadline(self._timeouts.of(phase), since=max(began, self._asked_at))
            if grace is None and deadline.passed:
                self._status[worker_main.CANCELLED], grace = began, Deadline(GRACE_S)
                self._interrupt()
            elif grace is not None and grace.passed:
                self._lose(overdue=True)
            if self._line.wait(self._look_every_s):
                return

    def _interrupt(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(worker_main.INTERRUPT)

    def _has_exited(self, within_s: float) -> bool:
        with suppress(psutil.TimeoutExpired):
            self._exit_code = self.process.wait(within_s)
            return True
        return False

    def _end(self) -> None:
        Deadline(GRACE_S).wait(self._has_exited)
        self.kill()

    def _lose(self, overdue: bool = False) -> NoReturn:
        self.kill() if overdue else self._end()
        env, phase, code = (
            int(self._status[worker_main.ENV]),
            Phase(int(self._status[worker_main.PHASE])),
            self._exit_code or 0,
        )
        if overdue or code == -worker_main.INTERRUPT:  # the signal kills a worker that has no handler yet
            reason = self._timeouts.passed(phase)
        elif -code in set(signal.Signals):
            reason = f"was killed by {signal.Signals(-code).name} {phase}"
        else:
            reason = f"ended its process with code {int(code)} {phase}"
        lines = self._dump.rpartition(_STACK)[2].splitlines() if overdue or "Fatal Python" in self._dump else []
        ours = str(Path(__file__).parents[1])
        frames = [line for line in lines if line.startswith("  File ")]
        theirs = frames[: next((place for place, line in enumerate(frames) if ours in line), None)]
        raise Lost(Fault(env, reason, "\n".join(["Its stack, most recent call first:", *theirs]) if theirs else ""))


def _spawn(files: list[int], memory: int | None) -> tuple[int, int]:
    """Start a worker, and return its pid and the descriptor number of `memory` in it."""
    files = files if memory is None else [*files, memory]
    numbers = range(max(files) + 1, max(files) + 1 + len(files))
    actions: list[Any] = [(os.POSIX_SPAWN_DUP2, file, number) for file, number in zip(files, numbers, strict=True)]
    actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path))), *map(str, numbers)]
    # Its own process group keeps Ctrl-C from the worker, and lets its children be killed with it. A new session would
    # too, but Linux schedules sessions separately, so yielding to the worker would not work.
    pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=actions, setpgroup=0, setsigmask=[])
    return pid, numbers[-1]


def _fork(files: list[int], parents: list[int], first: Callable[[worker_main.Host], Any]) -> int:
    sys.stdout.flush()
    # about threads, which the child does not use
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if pid := os.fork():
            return pid
    try:
        os.setpgid(0, 0)
        for stop in (signal.SIGINT, signal.SIGTERM):  # the node's handlers would act on the node's run
            signal.signal(stop, signal.SIG_DFL)
        gc.freeze()  # a finaliser that touched the parent's sockets would abort
        for file in parents:
            os.close(file)
        if "torch" in sys.modules:  # OpenMP's threads are gone, and it would wait for them
            tensors.torch_module().set_num_threads(1)
        worker_main.serve(files, first)
    finally:
        os._exit(0)
