"""Each node's file under `status/`, which `ditask status` reads, and the table of `--profile`."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

from ding_like.run.logs import NodeLog
from ding_like.system.activity import board, describe_time
from ding_like.system.threads import running_beside

PERIOD_S = 1.0


@contextmanager
def writing_status(log: NodeLog, progress: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """Write the status file from a thread, so that it stays current and names a middleware that is stuck."""
    who = {"pid": os.getpid(), "born": psutil.Process().create_time(), "host": socket.gethostname()}

    def write(has_ended: bool) -> None:
        now = {"ended": has_ended, "doing": str(board.activity), "spent": board.spent()}
        log.note_status({**who, **now, **progress()})

    def beat(ended: threading.Event) -> None:
        while not ended.wait(PERIOD_S):
            write(has_ended=False)

    try:
        with running_beside("status", beat):
            yield
    finally:
        write(has_ended=True)


def profile(node: str, spent: Mapping[str, float], capture: Mapping[str, Mapping[str, Any]]) -> str:
    """`capture` is that of the run's summary."""
    total = sum(spent.values()) or 1.0
    lines = [
        f"  {seconds / total:6.1%} {seconds:9.2f} s  {describe_time(name)}"
        for name, seconds in sorted(spent.items(), key=lambda item: -item[1])
    ]
    for what, it in capture.items():
        counts = (
            "{replays:,} of {calls:,} calls replayed, from {recordings:,} recordings".format(**it)
            if "calls" in it
            else ""
        )
        reason = f"eager, because {it['why_not']}" if "why_not" in it else ""
        lines.append(f"  {what}: {'; '.join(filter(None, [counts, reason])) or 'replayed'}")
    return "\n".join([f"Time on {node}:", *lines])
