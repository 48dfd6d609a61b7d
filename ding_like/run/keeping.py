"""What a launcher writes into the run folder for nodes that cannot: they are dead, or on another host."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ding_like.errors import DingLikeError
from ding_like.run.folder import RunFolder
from ding_like.run.logs import open_log, write_status


def keep(run_dir: str, node: int, kind: str, value: Any) -> None:
    """It never raises, which would hide why a run failed. A full disk is reported by the files that matter more."""
    with suppress(OSError, DingLikeError):
        match kind:
            case "log":
                with open_log(Path(run_dir), node) as file:
                    file.write(value)
            case "status":
                write_status(Path(run_dir), node, value)
            case "mark":
                RunFolder(Path(run_dir)).mark(value)
