"""`ditask compare`."""

import csv
import io
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from ding_like.entry.results.curves import RETURN, Curves
from ding_like.entry.results.finding import find_runs
from ding_like.entry.results.groups import Group, Settings, group_runs, read_settings
from ding_like.entry.results.statistics import chance_to_beat, interval, iqm, p_value
from ding_like.entry.status import aligned, status_of
from ding_like.errors import UsageError, suggest
from ding_like.run.folder import SUMMARY, RunFolder

logger = logging.getLogger("ding_like")

_LEVEL, _FEW_SEEDS, _COLUMNS_OF_CHANCES = 0.05, 5, 4


class _Run(NamedTuple):
    settings: Settings
    status: str
    score: float | None
    weights: str | None


def compare(*dirs: str | os.PathLike[str], metric: str = RETURN, minimize: bool = False) -> list[dict[str, Any]]:
    """Group the runs in these folders by their settings, and give each group's statistics, the best group first."""
    comparison = Comparison(find_runs(dirs), metric, minimize)
    for note in comparison.notes:
        logger.warning(note)
    return comparison.rows


def command(dirs: Sequence[str], metric: str, minimize: bool, as_json: bool, as_csv: bool) -> str:
    if as_json and as_csv:
        raise UsageError("give either --json or --csv")
    if not (as_json or as_csv):
        return Comparison(find_runs(dirs), metric, minimize).table()
    rows = compare(*dirs, metric=metric, minimize=minimize)
    return json.dumps(rows) if as_json else _as_csv(rows)


def is_lower_better(metric: str, minimize: bool) -> bool:
    return minimize or metric.endswith("loss")


def refuse_unknown(metric: str, folders: Sequence[RunFolder]) -> None:
    """Raise unless one of the runs has logged the metric."""
    if not any(metric in Curves(folder, metric).names for folder in folders):
        known = sorted({name for folder in folders for name in Curves(folder).names})
        hint = suggest(metric, known) or f" There are: {', '.join(known)}." * bool(known)
        raise UsageError(f"no run has logged {metric!r}.{hint} --metric names another.")


class Comparison:
    def __init__(self, folders: Sequence[RunFolder], metric: str, minimize: bool) -> None:
        self._metric, self._sign = metric, -1 if is_lower_better(metric, minimize) else 1
        runs = [_read_run(folder, metric) for folder in folders]
        self.notes: list[str] = []
        self._counted = {"finished"}
        if not any(run.status == "finished" for run in runs):
            self._counted = {"running", "interrupted", "killed"}
            self.notes.append("No run has finished, so these are their latest scores, perhaps at different steps.")
        self._title, groups = group_runs([run.settings for run in runs])
        scored = [(self._row(group, runs), runs[group.members[0]].settings.get("env.id")) for group in groups]
        scored = [(row, env) for row, env in scored if row["runs"]]
        if not scored:
            refuse_unknown(metric, folders)
            raise UsageError(f"no run has a score to compare. Left out: {_counts(self._left_out(runs))}.")
        scored.sort(key=lambda it: (str(it[1]), -self._sign * it[0]["iqm"], it[0]["label"]))
        self.rows = [row for row, _ in scored]
        self._by_env = [[row for row, _ in own] for _, own in groupby(scored, itemgetter(1))]
        for rows in self._by_env:  # scores on different envs say nothing of each other
            self._rank(rows)
        self.notes += self._cautions(runs, groups)

    def table(self) -> str:
        head = f"{self._metric} at the end, as the interquartile mean (IQM)"
        lines = [f"{self._title}: {head}" if self._title else head]
        for rows in self._by_env:
            lines += ["", *aligned(list(self._cells(rows)))]
        return "\n".join([*lines, "", *self.notes]).rstrip()

    def _cells(self, rows: list[dict[str, Any]]) -> Iterator[list[str]]:
        rivals = rows[:_COLUMNS_OF_CHANCES] if len(rows) > 1 else []
        yield ["", "runs", "IQM", "95% interval", *(f"beats {self._number(it)}" for it in rivals), "settings"]
        for row in rows:
            span = "" if row["low"] is None else f"{row['low']:.5g} to {row['high']:.5g}"
            chances = ["" if it is row else f"{row['beats'][it['label']]:.0%}" for it in rivals]
            runs = f"{row['runs']} of {row['runs'] + sum(row['left_out'].values())}" if row["left_out"] else row["runs"]
            yield [self._number(row), str(runs), f"{row['iqm']:.5g}", span, *chances, row["label"]]

    def _row(self, group: Group, runs: Sequence[_Run]) -> dict[str, Any]:
        own = [runs[it] for it in group.members]
        # The same seed with the same score is one run that was made twice, and no further evidence.
        pairs = sorted({(it.settings.get("seed", 0), it.score or 0.0) for it in own if self._is_counted(it)})
        seeds, scores = [seed for seed, _ in pairs], [score for _, score in pairs]
        low, high = interval(scores) if len(scores) > 1 else (None, None)
        left_out = self._left_out(own) + Counter(repeated=sum(map(self._is_counted, own)) - len(pairs))
        return {
            "label": group.label,
            "settings": group.settings,
            "runs": len(scores),
            "seeds": seeds,
            "scores": scores,
            "iqm": float(iqm(scores)) if scores else None,
            "low": low,
            "high": high,
            "left_out": dict(left_out),
        }

    def _is_counted(self, run: _Run) -> bool:
        return run.status in self._counted and run.score is not None

    def _left_out(self, runs: Sequence[_Run]) -> Counter[str]:
        others = [run for run in runs if not self._is_counted(run)]
        return Counter("without a score" if run.status in self._counted else run.status for run in others)

    def _rank(self, rows: list[dict[str, Any]]) -> None:
        """Compare the groups of one env, which stand in order."""
        best, level = rows[0], _LEVEL / max(len(rows) - 1, 1)  # or one of many groups would differ by chance
        signed = {row["label"]: [self._sign * it for it in row["scores"]] for row in rows}
        for row in rows:
            own, others = signed[row["label"]], [it["label"] for it in rows if it is not row]
            row["beats"] = {label: chance_to_beat(own, signed[label]) for label in others}
            is_behind = row is not best and row["beats"][best["label"]] < 0.5
            row["clearly_worse"] = is_behind and p_value(own, signed[best["label"]]) < level
        for is_clear, form in [
            (True, "{} is better than {}, by more than chance would explain."),
            (False, "The seeds are too few to tell {} from {}, if they differ at all."),
        ]:
            if others := [self._number(row) for row in rows[1:] if row["clearly_worse"] == is_clear]:
                self.notes.append(form.format(self._number(best), ", ".join(others)))

    def _number(self, row: dict[str, Any]) -> str:
        return f"#{next(number for number, it in enumerate(self.rows, 1) if it is row)}"

    def _cautions(self, runs: Sequence[_Run], groups: Sequence[Group]) -> Iterator[str]:
        if any(row["runs"] < _FEW_SEEDS for row in self.rows):
            yield f"With fewer than {_FEW_SEEDS} seeds, too few for a bootstrap, an interval comes out too narrow."
        rows = {row["label"]: row for row in self.rows}
        places = {label: place for place, label in enumerate(rows)}
        by_weights: defaultdict[frozenset[str], list[str]] = defaultdict(list)
        for group in sorted(groups, key=lambda it: places.get(it.label, len(places))):
            row, own = rows.get(group.label), [runs[it] for it in group.members]
            if left_out := row["left_out"] if row else self._left_out(own):
                yield f"Left out of {self._number(row) if row else group.label}: {_counts(left_out)}."
            if row and len(set(row["seeds"])) < row["runs"]:
                yield f"{self._number(row)} has different scores from one seed. Did the code or the machine change?"
            if row and (weights := frozenset(it.weights for it in own if it.weights)):
                by_weights[weights].append(self._number(row))
        for numbers in by_weights.values():
            if len(numbers) > 1:
                yield f"{' and '.join(numbers)} ended with the same weights: their settings do not change the training."


def _read_run(folder: RunFolder, metric: str) -> _Run:
    weights = (folder.read_json(SUMMARY) or {}).get("weights_sha256")
    return _Run(read_settings(folder), status_of(folder)["status"], Curves(folder, metric).score(metric), weights)


def _counts(by_reason: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in sorted(by_reason.items()))


def _as_csv(rows: list[dict[str, Any]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    columns = ["runs", "iqm", "low", "high", "clearly_worse"]
    writer.writerow(["group", "label", *columns, *(f"beats_{number}" for number in range(1, len(rows) + 1))])
    for number, row in enumerate(rows, 1):
        label = "'" * row["label"].startswith(tuple("=+-@")) + row["label"]  # or a spreadsheet takes it for a formula
        writer.writerow([number, label, *map(row.get, columns), *(row["beats"].get(it["label"]) for it in rows)])
    return text.getvalue().rstrip("\n")
