"""Describes a node's failure or death for the launcher's error message."""

import itertools
import signal
import traceback
from dataclasses import dataclass
from pathlib import Path

from ding_like import errors
from ding_like.system.activity import Activity

_PACKAGE = Path(__file__).parents[3]
_NODE = str(Path(__file__).with_name("node.py"))


@dataclass(frozen=True)
class Failure:
    """A node's error as a class and plain text, because an exception may not survive pickling."""

    kind: type[errors.DingLikeError]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for kind in (
            errors.ConfigError,
            errors.PayloadError,
            errors.PipelineError,
            errors.UsageError,
            errors.PeerLost,
            errors.WriteError,
        ):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(errors.NodeError, f"failed: {explain(error)}")


def name_node(node: int, roles: list[str]) -> str:
    return f"node {node} ({' + '.join(roles)})" if roles else f"node {node}"


def too_late(node: str, timeout: float) -> errors.NodeError:
    return errors.NodeError(f"{node} did not start. If it needs more than {timeout:g} s, raise --start-timeout.")


def explain_death(exit_code: int, activity: Activity, dump: str) -> str:
    """Describe how a node's process died, and where. `dump` is what faulthandler wrote, if anything."""
    how = f"exited with code {exit_code}"
    if -exit_code in set(signal.Signals):
        how = f"was killed by {signal.Signals(-exit_code).name}"
    how += f" in {activity.running}." if activity.running else "."
    if how.startswith("was killed by SIGKILL"):
        how += " If nobody sent that, the system may have run out of memory."
    threads = dump.split("\n\n")
    # Show the thread that crashed, or the main thread if the crash was outside Python's threads.
    crashed = next((text for text in threads if text.startswith("Current thread")), None)
    crashed = crashed or next((text for text in threads if _NODE in text), "")
    frames = [line for line in crashed.splitlines() if line.startswith("  File ")]
    in_main = list(itertools.takewhile(lambda line: _NODE not in line, frames))
    stack = [line for line in in_main if not _is_runtime(Path(line.split('"')[1]))] or in_main
    return "\n".join([how, *["Its stack, most recent call first:"][: len(stack)], *stack])


def explain(error: BaseException) -> str:
    """Return the message of a ding_like error, or for any other error a traceback without the runtime's frames."""
    if isinstance(error, errors.DingLikeError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    last = report.stack[-1:]
    report.stack[:] = [f for f in report.stack if f in last or not _is_runtime(Path(f.filename))]
    return "".join([next(report.format_exception_only()), *report.format()]).rstrip()


def _is_runtime(file: Path) -> bool:
    is_ours = any(file.is_relative_to(_PACKAGE / folder) for folder in ("framework", "system", "entry"))
    return is_ours and not file.is_relative_to(_PACKAGE / "framework" / "middleware")
