"""What the page asks for, as JSON."""

import math
import threading
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ding_like.entry.board.shown_run import ShownRun
from ding_like.entry.results.curves import RETURN, Curve, Curves
from ding_like.entry.results.finding import runs_and_sweeps
from ding_like.entry.results.groups import group_runs
from ding_like.entry.results.statistics import SeedCurve, band
from ding_like.entry.status import is_gone
from ding_like.errors import UsageError
from ding_like.run.sweep_folder import SWEEP, TRIALS, SweepFolder

_MOST_CHARTS, _MOST_ERRORS = 4, 5
_RESAMPLES = 2000
"""Fewer than `compare` takes, since the bands of live runs are made again and again."""
_UNREADABLE = (UsageError, OSError, ValueError, TypeError, KeyError, AttributeError)
"""What a damaged or half-deleted folder may raise. One such folder must not take the page down."""
Json = dict[str, Any]


class _State(NamedTuple):
    """A run as a key of the bands' cache."""

    curves: Curves
    bytes_read: int
    seed: int | None
    status: str


class Views:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._runs: dict[Path, ShownRun] = {}
        self._sweeps: list[Path] = []
        self._reading_metrics = threading.Lock()

    def runs(self, wanted: str) -> Any:
        """The sweeps, and the runs whose name, settings or status hold each word of `wanted`."""
        rows = self._rows()
        shown = [row for _, row in rows if _matches(row, wanted)]
        overview = {"root": str(self._root), "counts": Counter(row["status"] for _, row in rows)}
        return _as_json(overview | {"runs": shown, "sweeps": list(filter(None, map(self._sweep, self._sweeps)))})

    def returns(self, wanted: str) -> Any:
        """A chart for each of the envs that were last trained on, with a band for each group of the wanted runs."""
        rows = [(run, row) for run, row in self._rows() if _matches(row, wanted) and not row.get("error")]
        rows.sort(key=lambda it: -(it[1]["changed_at"] or 0))
        charts = [self._chart([it for it in rows if it[1]["env"] == env]) for env in _first_envs(rows)]
        return _as_json({"charts": [chart for chart in charts if chart["lines"]]})

    def run(self, name: str, metric: str, node: str) -> Any:
        if (run := next((it for it in self._find() if _as_json(it.name) == name), None)) is None:
            raise UsageError("There is no such run here.")
        try:
            facts = run.facts()
            nodes = [it | {"times": run.times(it["node_id"])} for it in facts["nodes"]]
            logged = next((it["node_id"] for it in nodes if str(it["node_id"]) == node), nodes and nodes[0]["node_id"])
            details = {"nodes": nodes, "plan": run.plan(), "config": run.config(), "log": run.log(logged or 0)}
            return _as_json(facts | details | self._curves(run, metric) | {"root": str(self._root)})
        except _UNREADABLE as error:
            raise UsageError(f"This run cannot be read: {error}") from None

    def _find(self) -> list[ShownRun]:
        found = list(runs_and_sweeps(self._root))
        self._sweeps = [path for path, is_sweep in found if is_sweep and not (path / SWEEP).is_symlink()]
        runs = [self._runs.get(path) or ShownRun(path, self._root) for path, is_sweep in found if not is_sweep]
        self._runs = {run.path: run for run in runs}
        return [run for run in runs if run.stays_inside()]

    def _rows(self) -> list[tuple[ShownRun, Json]]:
        rows, settings = [], []
        for run in self._find():
            try:
                row, own = run.facts(), run.settings
                row["restarts"] = sum(node["restarts"] for node in row["nodes"])
                row["ailing"] = row["status"] == "running" and any(
                    node["health"] in ("dead", "silent") for node in row["nodes"]
                )
            except _UNREADABLE as error:
                row, own = {"name": run.name, "status": "unreadable", "error": str(error)}, {"run": run.name}
            rows.append((run, {key: value for key, value in row.items() if key != "nodes"}))
            settings.append(own)
        # Each run is told from those of its own sweep, since all of the folder would differ in too many keys.
        homes = [next((it for it in self._sweeps if run.path.is_relative_to(it)), None) for run, _ in rows]
        for home in set(homes):
            places = [place for place, it in enumerate(homes) if it == home]
            for group in group_runs([settings[place] for place in places])[1]:
                for member in group.members:
                    rows[places[member]][1]["settings"] = group.differences
        return rows

    def _sweep(self, path: Path) -> Json | None:
        try:
            folder = SweepFolder(path)
            is_killed = folder.status == "running" and is_gone(**folder.writer)
        except _UNREADABLE:
            return None
        entries = folder.entries.values()
        counts = Counter("killed" if is_killed and it.status == "running" else it.status for it in entries)
        counts["waiting"] += max(folder.planned - len(entries), 0)
        errors = [{"name": it.name, "error": it.error} for it in entries if it.error]
        return {
            "name": path.name,
            "prefix": "" if path == self._root else f"{path.relative_to(self._root)}/",
            "status": "killed" if is_killed else folder.status,
            "progress": folder.progress(),
            "counts": +counts,
            "keys": list(folder.definition.get("vary", ())),
            "trials": folder.definition.get("trials"),
            "errors": errors[:_MOST_ERRORS],
        }

    def _chart(self, rows: list[tuple[ShownRun, Json]]) -> Json:
        title, groups = group_runs([run.settings for run, _ in rows])
        lines = []
        for group in groups:
            members = [rows[it] for it in group.members]
            # The best trial is partly luck, so it stays out of the band of its fresh seeds.
            members = [it for it in members if not self._is_trial(it[0])] or members
            if line := self._band(members):
                lines.append(line | {"label": group.label, "runs": [run.name for run, _ in members]})
        return {"title": title, "lines": sorted(lines, key=lambda line: (-line["iqm"][-1], line["label"]))}

    def _is_trial(self, run: ShownRun) -> bool:
        return run.path.parent.name == TRIALS and run.path.parent.parent in self._sweeps

    def _band(self, rows: list[tuple[ShownRun, Json]]) -> Json | None:
        with self._reading_metrics:
            try:
                states = [
                    _State(run.evaluations, run.evaluations.refresh().bytes_read, row["seed"], row["status"])
                    for run, row in rows
                ]
            except UsageError:  # the run has just been deleted
                return None
            return _band_of(tuple(states))

    def _curves(self, run: ShownRun, metric: str) -> Json:
        with self._reading_metrics:
            names = (curves := _curves_of(run).refresh()).names
            usual = [name for name in (RETURN, "collect/return") if name in names]
            others = [name for name in names if name not in usual]
            chosen = next((name for name in (metric, "learn/loss", *others) if name in others), None)
            lines = {name: _as_line(curves.curve(name)) for name in [*usual, *filter(None, [chosen])]}
            return {"metrics": others, "metric": chosen, "curves": lines}


@lru_cache(maxsize=4)
def _curves_of(run: ShownRun) -> Curves:
    return run.all_curves()


@lru_cache(maxsize=4096)
def _band_of(states: tuple[_State, ...]) -> Json | None:
    runs = [SeedCurve(curve, it.seed, it.status == "finished") for it in states if (curve := it.curves.curve(RETURN))]
    return {name: column.tolist() for name, column in band(runs, _RESAMPLES)._asdict().items()} if runs else None


def _as_line(curve: Curve | None) -> Json:
    return {"steps": curve[0].tolist(), "iqm": curve[1].tolist()} if curve else {"steps": [], "iqm": []}


def _first_envs(rows: list[tuple[ShownRun, Json]]) -> list[Any]:
    return sorted(list(dict.fromkeys(row["env"] for _, row in rows))[:_MOST_CHARTS], key=str)


def _matches(row: Json, wanted: str) -> bool:
    text = " ".join(str(row.get(key) or "") for key in ("name", "status", "algo", "env", "settings")).lower()
    return all(word in text for word in wanted.lower().split())


def _as_json(value: Any) -> Any:
    """JSON has no infinity, and a file's name need not be UTF-8."""
    if isinstance(value, dict):
        return {key: _as_json(it) for key, it in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
