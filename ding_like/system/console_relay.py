"""The relay process, which copies a run's output to the console. It always reads, so no write fails or blocks for long.

It runs as a script, and imports only the standard library. Its arguments are the control socket, and then pairs of a
descriptor to read and one to write. It is a process because a thread would lose the last output before a crash, and
would wait for the GIL while C code waits for the thread to read.
"""

import fcntl
import os
import select
import sys
import termios
import threading
import time
from contextlib import suppress

_LAG_BYTES, _PAUSE_S = 2**16, 0.5
"""A console that lags by `_LAG_BYTES` slows the run down, as it would any program, unless it stalls for `_PAUSE_S`."""
_BACKLOG_BYTES, _STALL_S = 16 * 2**20, 3.0
"""Text is dropped only if the console has taken nothing for `_STALL_S`, and the backlog is full or the run is over."""
FAILED, STAYS = 1, 2
"""Bits of the reply on the control socket."""
_WRITE_BYTES = 4096
"""A pipe never interleaves a write of up to this size with those of other writers."""
_PIPE_BYTES, _TAIL_BYTES = 2**20, 2**18
_QUIET_S = 0.05


def copy_window_size(terminal: int, to: int) -> None:
    with suppress(OSError, termios.error):
        termios.tcsetwinsize(to, termios.tcgetwinsize(terminal))


class Channel:
    def __init__(self, source: int, console: int) -> None:
        self.source, self._console = source, console
        self.is_open, self.has_failed = True, False
        self._is_terminal = os.isatty(source)
        self._backlog, self._dropped, self._is_writing = bytearray(), 0, False
        self._moved_at, self._changed = time.monotonic(), threading.Condition()
        threading.Thread(target=self._write_all, daemon=True).start()

    def read(self) -> None:
        try:
            data = os.read(self.source, 2**16)
        except OSError:  # a terminal reports in this way that its other end has closed
            data = b""
        self.is_open = bool(data)
        if self._is_terminal:
            copy_window_size(self._console, self.source)
        with self._changed:
            if not self._waiting():
                self._moved_at = time.monotonic()
            self._backlog += data
            self._changed.notify_all()
            self._await(_LAG_BYTES, _PAUSE_S)
            self._shrink_to(_BACKLOG_BYTES)

    def finish(self) -> None:
        """Wait for the backlog to drain. A pipe that is not being read is enlarged, so a pager still gets the end."""
        with self._changed:
            self._shrink_to(_TAIL_BYTES)
            if not self._changed.wait_for(lambda: not self._waiting(), _QUIET_S):
                with suppress(OSError, AttributeError):
                    fcntl.fcntl(self._console, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
                    self._moved_at = time.monotonic()
            self.has_failed |= not self._await(0)

    def _waiting(self) -> int:
        return len(self._backlog) + self._is_writing

    def _await(self, size: int, patience_s: float = _STALL_S) -> bool:
        """Wait until the backlog has shrunk to `size`. Return False if the console stalls first."""
        while self._waiting() > size:
            if (left := self._moved_at + patience_s - time.monotonic()) <= 0:
                return False
            self._changed.wait(left)
        return True

    def _shrink_to(self, size: int) -> None:
        if not self._await(size):
            excess = max(len(self._backlog) - size, 0)
            del self._backlog[:excess]
            self._dropped += excess

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._is_writing, self._moved_at = False, time.monotonic()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog)
                data = self._backlog[: self._backlog.rfind(b"\n", 0, _WRITE_BYTES) + 1 or _WRITE_BYTES]
                del self._backlog[: len(data)]
                if self._dropped:
                    data[:0] = f"\n[{self._dropped:,} bytes are left out: the console was not being read.]\n".encode()
                self._is_writing, self._dropped = True, 0
            self._write(data)

    def _write(self, data: bytearray) -> None:
        """Write to the console, dropping what fails. Later writes still try, since a full disk may recover."""
        while data:
            try:
                del data[: os.write(self._console, data)]
            except BlockingIOError:
                select.select([], [self._console], [])
            except OSError:
                self.has_failed = True
                return


def _read(channels: list[Channel], others: list[int], timeout: float | None) -> list[int]:
    """Read the channels that have data, and return the ready descriptors. `select` would refuse high descriptors."""
    poller = select.poll()
    for file in [*(channel.source for channel in channels if channel.is_open), *others]:
        poller.register(file, select.POLLIN)
    ready = [file for file, _ in poller.poll(timeout and 1000 * timeout)]
    for channel in channels:
        if channel.source in ready:
            channel.read()
    return ready


def _catch_up(channels: list[Channel]) -> int:
    for _ in range(64):  # enough reads to empty a pipe or terminal, but bounded: a writer may never stop
        if not (any(channel.is_open for channel in channels) and _read(channels, [], _QUIET_S)):
            break
    for channel in channels:
        channel.finish()
    return FAILED * any(it.has_failed for it in channels) | STAYS * any(it.is_open for it in channels)


def main(control: int, *files: int) -> None:
    """Relay until all writers have closed. Unless it is killed, the run asks once on `control` for a flush."""
    channels = [Channel(*pair) for pair in zip(files[::2], files[1::2], strict=True)]
    while any(channel.is_open for channel in channels) and control not in _read(channels, [control], None):
        pass
    reply = _catch_up(channels)
    with suppress(OSError):
        os.write(control, bytes([reply]))
    if reply & STAYS:
        while any(channel.is_open for channel in channels):
            _read(channels, [], None)
        _catch_up(channels)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
