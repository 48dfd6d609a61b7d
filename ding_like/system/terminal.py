"""Clears the terminal's line, which may hold another process's progress bar."""

import os
from contextlib import suppress

CLEAR_LINE = "\r\x1b[K"


def clear_line() -> None:
    """For a launcher or a signal handler. Not through sys.stderr, whose lock interrupted code may hold."""
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, CLEAR_LINE.encode())
