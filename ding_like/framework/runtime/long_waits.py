"""Reports a long wait in a run of one process, which has no launcher to do that."""

import math
import sys
import sysconfig
import textwrap
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ding_like.framework.parallel.launch.health import Stalls, Vitals
from ding_like.framework.parallel.transport.router import current_router
from ding_like.run.options import current_options
from ding_like.system.activity import board, label
from ding_like.system.clock import Stopwatch
from ding_like.system.threads import running_beside

_PACKAGE = Path(__file__).parents[2]
_LOOKS = 20
"""The number of checks before the first report."""
_BUSY_SHARE = 0.05
_SHOWN_FRAMES = 6
_watching = threading.Lock()


class _Line(NamedTuple):
    """Unlike a frame it keeps no variables alive, and unlike a `FrameSummary` it touches no file."""

    module: str
    file: str
    number: int
    function: str

    @classmethod
    def of(cls, frame: FrameType, number: int) -> "_Line":
        return cls(str(frame.f_globals.get("__name__")), frame.f_code.co_filename, number, frame.f_code.co_name)


@contextmanager
def reporting_hangs(doing: str | None = None) -> Iterator[None]:
    """`doing` names work outside any middleware. On a node it is for the launcher's report."""
    with ExitStack() as stack:
        if doing is not None:
            stack.callback(board.run, board.run(label(doing)))
        if current_router() is None and current_options().timeouts and _watching.acquire(blocking=False):
            stack.callback(_watching.release)
            stack.enter_context(running_beside("hangs", partial(_watch, threading.get_ident())))
        yield


def _watch(main: int, ended: threading.Event) -> None:
    stalls = Stalls()
    period_s = stalls.next_s / _LOOKS
    moves, cpu_s, still, idle = -1, _others_cpu_s(), Stopwatch(), Stopwatch()
    while not ended.wait(period_s):
        board.beat()
        activity, before_s, cpu_s = board.activity, cpu_s, _others_cpu_s()
        if cpu_s - before_s > _BUSY_SHARE * period_s:
            idle.restart()
        if activity.moves != moves:
            moves = activity.moves
            still.restart()
        elif still.elapsed_s >= stalls.next_s:
            stacks = _stacks(main)
            modules = {line.module for lines in stacks for line in lines}
            if "bdb" in modules:  # it stands at a debugger's prompt
                still.restart()
                continue
            # Every env step counts as progress, so a single env call has lasted this long, busy or not.
            in_env = any(module.startswith("ding_like.envs.") for module in modules)
            vitals = Vitals(activity, still.elapsed_s, math.inf if in_env else idle.elapsed_s)
            stalls.report({0: vitals}, partial(_describe, stacks))


def _others_cpu_s() -> float:
    return time.process_time() - time.thread_time()


def _stacks(main: int) -> list[list[_Line]]:
    """Return the stacks of the task's thread and of busy middleware threads, innermost line last."""
    frames = sys._current_frames()
    pool = [thread.ident for thread in threading.enumerate() if thread.name.startswith("ding_like-middleware")]
    first, *others = [
        [_Line.of(*place) for place in traceback.walk_stack(frames[ident])][::-1]
        for ident in [main, *pool]
        if ident in frames
    ]
    return [first, *(lines for lines in others if any(line.module.startswith("ding_like.") for line in lines))]


def _describe(stacks: list[list[_Line]]) -> str:
    """For each thread, the last lines of the user's own code, and the line at which it stands."""
    text = ""
    for *outer, innermost in stacks:
        shown = [*(line for line in outer if _is_users(Path(line.file))), innermost][-_SHOWN_FRAMES:]
        text += "Its stack, most recent call last:\n"
        text += "".join(traceback.format_list([(line.file, line.number, line.function, None) for line in shown]))
    return "\n" + textwrap.indent(text.rstrip(), "    ")


def _is_users(file: Path) -> bool:
    libraries = [str(_PACKAGE), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))]
    is_library = file.name.startswith("<frozen") or any(map(file.is_relative_to, libraries))
    return not is_library or file.is_relative_to(_PACKAGE / "example")
