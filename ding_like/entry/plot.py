"""`ditask plot`."""

import io
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from ding_like.config.sources import read_file
from ding_like.errors import UsageError, suggest
from ding_like.run.files import write_atomically
from ding_like.run.folder import CONFIG, RunFolder
from ding_like.run.rows import RESUMED, STAMPS, step_of
from ding_like.values.tree import leaves

POINTS = 100
"""A longer curve is averaged over so many windows."""
_TITLES = {
    "collect/return": "Training return",
    "eval/return": "Evaluation return",
    "eval/win_rate": "Share of matches won",
    "eval/rating": "Rating",
    "eval/loss": "Held-out loss",
}
_NO_DIFFERENCE = ("seed", "run_dir", "env.shards", "env.manager", "checkpoint.every", "log.every", "log.tensorboard")
_FORMATS, _COLUMNS = (".png", ".svg", ".pdf"), 3
Curve = tuple[NDArray[Any], NDArray[Any]]


def command(run_dirs: Sequence[str], metrics: Sequence[str], output: str | None) -> str:
    folders = [RunFolder(path) for path in dict.fromkeys(RunFolder.find(run_dir).path for run_dir in run_dirs)]
    path = folders[0].path / "curves.png" if output is None else Path(output).expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--output must end in one of {', '.join(_FORMATS)}, but is {output!r}")
    # A name with dollar signs is no formula, and one in a script that the font lacks is worth no warning.
    with (
        matplotlib.rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        draw(folders, metrics).savefig(content := io.BytesIO(), format=path.suffix[1:], dpi=150)
    write_atomically(path, content.getvalue())
    return f"The curves are in {path}"


def draw(folders: Sequence[RunFolder], metrics: Sequence[str]) -> Figure:
    runs = [read_curves(folder) for folder in folders]
    known = sorted({name for run in runs for name in run})
    for name in metrics:
        if name not in known:
            raise UsageError(f"no run has logged {name!r}.{suggest(name, known) or ' There are: ' + ', '.join(known)}")
    by_agent = [name for name in known if re.fullmatch("eval/.+/return", name)]
    usual = [*(name for name in _TITLES if name in known), *by_agent][: 3 * _COLUMNS]
    if not (metrics := metrics or usual or known[: 2 * _COLUMNS]):
        raise UsageError("the run has logged nothing yet")
    columns = min(len(metrics), _COLUMNS)
    rows, (title, groups) = -(-len(metrics) // columns), group(folders)
    figure = Figure(figsize=(max(5.2 * columns, 6.5), 3.8 * rows + 0.3 + 0.22 * len(groups)), layout="constrained")
    handles = {}
    for place, name in enumerate(metrics):
        axes = figure.add_subplot(rows, columns, place + 1, title=_TITLES.get(name, name), xlabel="steps")
        for colour, (label, members) in enumerate(groups.items()):
            if curves := [runs[member][name] for member in members if name in runs[member]]:
                steps, values = aligned(curves)
                style = {"color": f"C{colour}", "marker": "o" if len(steps) <= 30 else None, "markersize": 3}
                (handles[label],) = axes.plot(steps, np.nanmean(values, 0), **style)  # type: ignore[arg-type]
                axes.fill_between(
                    steps, np.nanmin(values, 0), np.nanmax(values, 0), color=f"C{colour}", alpha=0.2, lw=0
                )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    if len(folders) > 1:
        figure.legend(list(handles.values()), list(handles), loc="outside lower center", frameon=False)
    return figure


def read_curves(folder: RunFolder) -> dict[str, Curve]:
    """Read each metric's steps and values, without those that a resume has undone."""
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for row in folder.read_metrics():
        step = step_of(row)
        if RESUMED in row:
            for earlier in points.values():
                earlier.sort(key=lambda point: point[0])
                del earlier[bisect_right(earlier, step, key=lambda point: point[0]) :]
            continue
        for name, value in row.items():
            if name not in STAMPS and value is not None:
                points[name].append((step, value))
    return {name: _averaged(*np.array(found, float).T) for name, found in points.items() if found}


def aligned(curves: Sequence[Curve]) -> Curve:
    """The runs' values `[runs, steps]` on common steps. Where a run has not begun or has ended, it has NaN."""
    steps = np.unique(np.concatenate([own for own, _ in curves]))
    if len(curves) > 1 and len(steps) > POINTS:
        steps = steps[np.linspace(0, len(steps) - 1, POINTS).astype(int)]
    return steps, np.array([np.interp(steps, *curve, left=np.nan, right=np.nan) for curve in curves])


def group(folders: Sequence[RunFolder]) -> tuple[str, dict[str, list[int]]]:
    """Group the runs that differ only in their seed. Return a title, and each label's indices into the runs."""
    configs = [
        dict(leaves(read_file(folder.path / CONFIG))) if (folder.path / CONFIG).exists() else {"run": folder.path.name}
        for folder in folders
    ]
    keys = [key for key in dict.fromkeys(key for config in configs for key in config) if key not in _NO_DIFFERENCE]
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for place, config in enumerate(configs):
        alike[tuple(str(config.get(key)) for key in differing)].append(place)
    # Only the keys that tell further groups apart: another algorithm differs in dozens.
    telling: list[int] = []
    for column in range(len(differing)):
        if len({tuple(it[c] for c in [*telling, column]) for it in alike}) > len(
            {tuple(it[c] for c in telling) for it in alike}
        ):
            telling.append(column)
    groups = {}
    for values, members in alike.items():
        parts = [
            values[c] if differing[c] in ("algo", "env.id", "run") else f"{differing[c]} = {values[c]}" for c in telling
        ]
        band = [f"mean and range of {len(members)} runs"] * (len(members) > 1)
        groups[", ".join(parts + band)] = members
    shared = [str(configs[0][key]) for key in ("run", "algo", "env.id") if key not in differing and configs[0].get(key)]
    return " on ".join(shared), groups


def _averaged(steps: NDArray[Any], values: NDArray[Any]) -> Curve:
    few = len(np.unique(steps)) <= POINTS
    _, window, counts = np.unique(
        steps if few else np.ceil(steps / steps.max() * POINTS), return_inverse=True, return_counts=True
    )
    return np.bincount(window, steps) / counts, np.bincount(window, values) / counts
