"""Finds the runs and sweeps in a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ding_like.errors import UsageError
from ding_like.run.folder import METRICS, RunFolder
from ding_like.run.sweep_folder import SWEEP, TRIALS

MAX_DEPTH = 6


def runs_and_sweeps(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each one's folder, and whether it is a sweep. Links to folders are not followed."""
    for name, folders, files in os.walk(root):
        here, is_run = Path(name), METRICS in files
        goes_deeper = not is_run and len(here.relative_to(root).parts) < MAX_DEPTH
        folders[:] = sorted(it for it in folders if goes_deeper and not it.startswith("."))
        if is_run or SWEEP in files:
            yield here, not is_run


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """The runs in these folders, each once.

    A search's trials count only if they or their folder are named, since the best of them is partly luck.
    """
    found: dict[Path, RunFolder] = {}
    for root in (Path(path).expanduser().absolute() for path in paths):
        inside = list(runs_and_sweeps(root))
        trials = {path / TRIALS for path, is_sweep in inside if is_sweep}
        runs = [path for path, is_sweep in inside if not is_sweep and path.parent not in trials]
        if trials and not runs:
            hint = f" Its trials are in {it}." if (it := min(trials)).exists() else ""
            raise UsageError(f"the sweep in {root} has no runs to compare yet.{hint}")
        for path in runs or [RunFolder.find(root).path]:
            found.setdefault(path.resolve(), RunFolder(path))
    return list(found.values())
