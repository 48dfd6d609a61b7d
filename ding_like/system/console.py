"""Shields a run from its console, which may close, fill up or stall at any moment.

During a run, descriptors 1 and 2 lead to a relay process, which also shields C code, nodes, env workers and programs.
"""

import os
import socket
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from ding_like.system.process_marks import start_helper
from ding_like.system.process_settings import SharedState
from ding_like.system.threads import in_thread

if sys.platform != "win32":
    import tty

    from ding_like.system import console_relay


def fill_closed_streams(undo: ExitStack) -> None:
    """Point closed standard streams at the null device, or new files would get descriptors 0 to 2 and printed text."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
        undo.callback(os.close, null)
    os.close(null)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None or getattr(stream, "closed", False) is True:
            nowhere = undo.enter_context(open(os.devnull, "w", errors="replace"))  # noqa: PTH123, SIM115
            undo.callback(setattr, sys, name, stream)
            setattr(sys, name, nowhere)


def _protect(undo: ExitStack) -> None:
    fill_closed_streams(undo)
    if sys.platform != "win32" and (consoles := _consoles()):
        _relay(consoles, undo)


console = SharedState(_protect)


def _consoles() -> list[list[int]]:
    """Group descriptors 1 and 2 by destination, so that text for the same destination stays in order."""
    found: dict[tuple[int, int], list[int]] = {}
    null = os.stat(os.devnull)  # noqa: PTH116
    for file in (1, 2):
        # A descriptor that is not inheritable is a user's file that took the number of a closed console.
        if os.get_inheritable(file) and not os.path.samestat(status := os.fstat(file), null):
            found.setdefault((status.st_dev, status.st_ino), []).append(file)
    return list(found.values())


def _relay(consoles: list[list[int]], undo: ExitStack) -> None:
    originals = {file: os.dup(file) for files in consoles for file in files}
    for original in originals.values():
        undo.callback(os.close, original)
    control, theirs = socket.socketpair()
    undo.enter_context(control).settimeout(None)
    with theirs, ExitStack() as ends:
        theirs.settimeout(None)
        pipes = [_pipe_like(files[0], ends) for files in consoles]
        pairs = [str(it) for (source, _), files in zip(pipes, consoles, strict=True) for it in (source, files[0])]
        passed = [theirs.fileno(), *(source for source, _ in pipes)]
        helper = start_helper([console_relay.__file__, str(theirs.fileno()), *pairs], pass_fds=passed, stdin=theirs)

        @undo.callback
        def put_back() -> None:
            reply = console_relay.STAYS
            try:
                _flush()
            finally:
                for file, original in originals.items():
                    os.dup2(original, file)
            try:
                with suppress(OSError):  # the relay may have exited already
                    control.send(b".", getattr(socket, "MSG_NOSIGNAL", 0))
                with suppress(OSError):
                    reply = (control.recv(1) or [console_relay.FAILED])[0]
            finally:
                if not reply & console_relay.STAYS:
                    helper.wait()
                elif not console.lasts_until_exit:  # a process that the user started still writes to the relay
                    in_thread("relay", helper.wait)
            if (
                reply & console_relay.FAILED and console.lasts_until_exit
            ):  # otherwise Python's last flush would fail and change the exit code
                _discard(originals)

        for (_, sink), files in zip(pipes, consoles, strict=True):
            for file in files:
                os.dup2(sink, file)


def _pipe_like(file: int, ends: ExitStack) -> tuple[int, int]:
    """Return a pipe's read and write ends. A terminal gets a pty, for progress bars, colours and debuggers."""
    pair = None
    if os.isatty(file):
        with suppress(OSError):
            pair = os.openpty()
            tty.setraw(pair[1])
            console_relay.copy_window_size(file, pair[1])
    pair = pair or os.pipe()
    for end in pair:
        ends.callback(os.close, end)
    return pair


def _flush() -> None:
    for stream in filter(None, [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]):
        with suppress(OSError, ValueError):
            stream.flush()


def _discard(files: Iterable[int]) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    for file in files:
        os.dup2(null, file)
    os.close(null)
