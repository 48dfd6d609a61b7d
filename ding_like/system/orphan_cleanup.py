"""A tiny process that outlives a killed run, just long enough to clean up after it.

Nodes notice the launcher's death by themselves. This process covers nodes that cannot react, the time before any node
has started, and the programs that the run has started.
"""

import _multiprocessing  # type: ignore[import-not-found]
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ding_like.system.activity import GRACE_S, read_activity
from ding_like.system.clock import Stopwatch
from ding_like.system.process_marks import Mark, kill_marked, start_helper

_FILE_CLOCK_S = 0.01
"""How far a file's time may lag behind the clock."""
# The program imports almost nothing unless its parent dies, so it takes only a few MB. A fork of the parent may hold
# the pipe open, so the program also checks whether its parent has changed.
_PROGRAM = f"""
import os, select, sys
told = b""
while True:
    if os.name != "posix" or select.select([0], [], [], 0.25)[0]:
        if not (more := os.read(0, 65536)):
            break
        told += more
    elif os.getppid() != int(sys.argv[1]):
        break
import json, site
site.main()
if told := [json.loads(line) for line in told.split(b"\\n")[:-1]]:
    sys.path[:] = told[0]
    from {__name__} import clean_up
    clean_up(told[1:])
"""


class OrphanCleanup:
    def __init__(self, mark: Mark) -> None:
        """Start the cleanup process. If this process dies, the cleanup kills all processes that carry `mark`."""
        self.mark = mark
        self._process = start_helper(["-c", _PROGRAM, str(os.getpid())], stdin=subprocess.PIPE, bufsize=0)
        self._tell(list(map(str, sys.path)))
        self._tell({"mark": mark})

    def watch_folder(self, folder: Path) -> None:
        self._tell({"folder": str(folder)})

    def watch_semaphore(self, name: str) -> None:
        """Register a semaphore for removal. Call this before the semaphore is created."""
        self._tell({"semaphore": name, "making_since": time.time()})

    def semaphores_are_made(self) -> None:
        self._tell({"making_since": None})

    def watch_process(self, pid: int, activity_file: Path | None = None) -> None:
        """Register a process to kill. A node, which has an activity file, gets time to stop, and a helper gets none."""
        with suppress(psutil.Error):
            born = psutil.Process(pid).create_time()
            self._tell({"pid": pid, "born": born, "activity": activity_file and str(activity_file)})

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _tell(self, value: object) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(json.dumps(value).encode() + b"\n")


def clean_up(told: list[dict[str, Any]]) -> None:
    ending, died_at = Stopwatch(), time.time()
    for entry in sorted((entry for entry in told if "pid" in entry), key=lambda entry: bool(entry["activity"])):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(entry["pid"])
            if process.create_time() != entry["born"]:  # another process has reused the pid
                continue
            while entry["activity"] and process.status() != psutil.STATUS_ZOMBIE:
                if (left := read_activity(Path(entry["activity"])).grace_s - ending.elapsed_s) <= 0:
                    break
                with suppress(psutil.TimeoutExpired):
                    process.wait(min(left, GRACE_S / 10))
            process.kill()
    for entry in told:
        if "mark" in entry:
            kill_marked(Mark(*entry["mark"]))
        elif "folder" in entry:
            shutil.rmtree(entry["folder"], ignore_errors=True)
        elif "semaphore" in entry:
            unlink_semaphore(entry["semaphore"])
    if since := next((entry["making_since"] for entry in told[::-1] if "making_since" in entry), None):
        _remove_semaphore_draft(since, until=died_at)


def _remove_semaphore_draft(since: float, until: float) -> None:
    """Remove the randomly named file in which glibc prepares a semaphore. A kill at that moment leaves it behind."""
    for path in Path("/dev/shm").glob("sem.??????"):
        with suppress(OSError):
            if (status := path.stat()).st_uid == os.getuid() and since - _FILE_CLOCK_S <= status.st_mtime <= until:
                path.unlink()


def unlink_semaphore(name: str) -> None:
    with suppress(FileNotFoundError):
        _multiprocessing.sem_unlink(name)
