"""Clears the terminal's line, which may hold another process's progress bar."""

import os
from contextlib import suppress

CLEAR_LINE = "\r\x1b[K"


def clear_line() -> None:
    """Clear the line from a launcher or signal handler, without sys.stderr: interrupted code may hold its lock."""
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, CLEAR_LINE.encode())
