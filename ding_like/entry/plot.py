"""`ditask plot`."""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ding_like.entry.results.curves import Curves
from ding_like.entry.results.finding import find_runs
from ding_like.entry.results.groups import group_runs, read_settings
from ding_like.entry.results.statistics import SeedCurve, band
from ding_like.entry.status import status_of
from ding_like.errors import UsageError, suggest
from ding_like.run.files import write_atomically
from ding_like.run.folder import RunFolder

_TITLES = {
    "collect/return": "Training return",
    "eval/return": "Evaluation return",
    "eval/win_rate": "Share of matches won",
    "eval/rating": "Rating",
    "eval/loss": "Held-out loss",
}
_FORMATS, _COLUMNS = (".png", ".svg", ".pdf"), 3


def command(run_dirs: Sequence[str], metrics: Sequence[str], output: str | None) -> str:
    folders = find_runs(run_dirs)
    path = (Path(run_dirs[0], "curves.png") if output is None else Path(output)).expanduser().absolute()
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
    runs = list(map(Curves, folders))
    known = sorted({name for run in runs for name in run.names})
    for name in metrics:
        if name not in known:
            raise UsageError(f"no run has logged {name!r}.{suggest(name, known) or ' There are: ' + ', '.join(known)}")
    by_agent = [name for name in known if re.fullmatch("eval/.+/return", name)]
    usual = [*(name for name in _TITLES if name in known), *by_agent][: 3 * _COLUMNS]
    if not (metrics := metrics or usual or known[: 2 * _COLUMNS]):
        raise UsageError("the run has logged nothing yet")
    columns = min(len(metrics), _COLUMNS)
    rows, (title, groups) = -(-len(metrics) // columns), group_runs(settings := list(map(read_settings, folders)))
    has_finished = [status_of(folder)["status"] == "finished" for folder in folders]
    figure = Figure(figsize=(max(5.2 * columns, 6.5), 3.8 * rows + 0.3 + 0.22 * len(groups)), layout="constrained")
    handles = {}
    for place, name in enumerate(metrics):
        axes = figure.add_subplot(rows, columns, place + 1, title=_TITLES.get(name, name), xlabel="steps")
        for colour, (label, _, members) in enumerate(groups):
            curves = {it: curve for it in members if (curve := runs[it].curve(name))}
            if own := [SeedCurve(curve, settings[it].get("seed"), has_finished[it]) for it, curve in curves.items()]:
                steps, middle, low, high = band(own)
                parts = [label] * (len(groups) > 1) + [f"IQM and 95% interval of {len(members)} runs"] * (
                    len(members) > 1
                )
                style = {"color": f"C{colour}", "marker": "o" if len(steps) <= 30 else None, "markersize": 3}
                (handles[", ".join(parts)],) = axes.plot(steps, middle, **style)  # type: ignore[arg-type]
                axes.fill_between(steps, low, high, color=f"C{colour}", alpha=0.2, lw=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    if len(folders) > 1:
        figure.legend(list(handles.values()), list(handles), loc="outside lower center", frameon=False)
    return figure
