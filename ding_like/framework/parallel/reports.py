"""How a node's end is put into words for the launcher."""

import itertools
import signal
import traceback
from dataclasses import dataclass
from pathlib import Path

from ding_like import errors

_RUNTIME = Path(__file__).parents[1]


@dataclass(frozen=True)
class Failure:
    """Plain text, because an exception may not survive pickling."""

    kind: type[errors.DingLikeError]
    message: str

    @classmethod
    def of(cls, error: BaseException, node: int) -> "Failure":
        for kind in (errors.ConfigError, errors.PayloadError, errors.PipelineError, errors.UsageError, errors.PeerLost):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(errors.NodeError, f"node {node} failed: {explain(error)}")


def explain_death(node: int, exit_code: int, dump: str) -> str:
    """`dump` is what faulthandler wrote, if anything."""
    how = f"exited with code {exit_code}"
    if -exit_code in set(signal.Signals):
        how = f"was killed by {signal.Signals(-exit_code).name}"
    frames = [line for line in dump.splitlines() if line.startswith("  File ")]
    in_main = itertools.takewhile(lambda line: str(_RUNTIME / "parallel" / "node.py") not in line, frames)
    stack = [line for line in in_main if not _is_runtime(Path(line.split('"')[1]))]
    return "\n".join([f"node {node} {how}.", *["Its stack, most recent call first:"][: len(stack)], *stack])


def explain(error: BaseException) -> str:
    """Our own errors in their words, and any other with a traceback that leaves out the runtime's frames."""
    if isinstance(error, errors.DingLikeError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    last = report.stack[-1:]
    report.stack[:] = [f for f in report.stack if f in last or not _is_runtime(Path(f.filename))]
    return "".join([next(report.format_exception_only()), *report.format()]).rstrip()


def _is_runtime(file: Path) -> bool:
    return file.parent in (_RUNTIME, _RUNTIME / "parallel", _RUNTIME.parent / "entry")
