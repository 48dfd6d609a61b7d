"""A tiny process that outlives a killed launcher, just long enough to remove what that left.

Nodes notice the launcher's death by themselves. The janitor is for those that cannot act on it, and for the time
before there are any.
"""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ding_like.framework.activity import GRACE_S, read_activity
from ding_like.framework.clock import Stopwatch

MARK = "DITASK_LAUNCH"
"""Set for the nodes, so that the processes which they start can be found after they have died."""

# It imports nothing of ours unless the launcher dies, and so takes a few MB.
_PROGRAM = f"""
import json, sys
told = [json.loads(line) for line in sys.stdin]
if told:
    sys.path[:] = told[0]
    from {__name__} import clean_up
    clean_up(told[1:])
"""


class Janitor:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", _PROGRAM]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        self._tell(list(map(str, sys.path)))

    def mind_folder(self, folder: Path) -> None:
        self._tell({"folder": str(folder)})

    def mind_process(self, pid: int, activity_file: Path | None = None) -> None:
        """A node, which has an activity file, gets time to stop. A helper process gets none."""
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
    ending = Stopwatch()
    for entry in sorted((entry for entry in told if "pid" in entry), key=lambda entry: bool(entry["activity"])):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(entry["pid"])
            if process.create_time() != entry["born"]:  # the id has gone to another process
                continue
            while entry["activity"] and process.status() != psutil.STATUS_ZOMBIE:
                if (left := read_activity(Path(entry["activity"])).grace_s - ending.elapsed_s) <= 0:
                    break
                with suppress(psutil.TimeoutExpired):
                    process.wait(min(left, GRACE_S / 10))
            process.kill()
    for entry in told:
        if "folder" in entry:
            kill_strays(Path(entry["folder"]))
            shutil.rmtree(entry["folder"], ignore_errors=True)


def kill_strays(folder: Path) -> None:
    """End what the nodes of the launch with this private folder have started."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == folder.name:
                process.kill()
