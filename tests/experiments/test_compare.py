"""`ditask compare` and `ditask plot`."""

import csv
import json
from pathlib import Path

import pytest

import ding_like
from ding_like.entry import compare, plot
from ding_like.entry.results.curves import Curves
from ding_like.errors import UsageError
from tests.experiments.stored import stored_group, stored_run
from tests.support import ditask


def table(*dirs, metric="eval/return", minimize=False):
    return compare.command(dirs, metric, minimize, False, False)


def test_groups_are_ranked_in_each_form():
    stored_group("runs/slow", [1, 2, 3, 4, 100], learn={"epochs": 1, "threads": 1})
    stored_group("runs/fast", [104, 105, 106, 107, 108], learn={"epochs": 2, "threads": 2})
    best, worst = json.loads(ditask("compare", "runs", "runs/slow/0", "--json").stdout)
    assert (best["settings"], best["iqm"], best["beats"]) == ({"learn.epochs": 2}, 106, {"learn.epochs = 1": 1})
    assert (worst["runs"], worst["iqm"], worst["clearly_worse"]) == (5, 3, True)
    assert 1 <= worst["low"] < 3 < worst["high"] <= 100

    lines = table("runs").splitlines()
    assert lines[3].split() == f"#1 5 106 {best['low']:.5g} to {best['high']:.5g} 100% learn.epochs = 2".split()
    assert lines[-1] == "#1 is better than #2, by more than chance would explain."
    first, _ = csv.DictReader(compare.command(["runs"], "eval/return", False, False, True).splitlines())
    assert (first["label"], float(first["iqm"]), first["beats_2"]) == ("learn.epochs = 2", 106, "1.0")
    assert ding_like.compare("runs", minimize=True)[0]["iqm"] == 3


@pytest.mark.parametrize(("these", "those"), [([1, 2, 3], [7, 8, 9]), ([1], [9]), ([1, 3, 5, 7, 9], [2, 4, 6, 8, 10])])
def test_it_says_when_the_seeds_are_too_few(these, those):
    stored_group("a", these, algo="dqn", learn={"epochs": 3})
    stored_group("b", those)
    assert "The seeds are too few to tell #1 from #2" in table("a", "b")
    assert [(it["label"], it["low"] is None) for it in ding_like.compare("a", "b")] == [
        (algo, len(these) == 1) for algo in ("ppo", "dqn")
    ]


def test_runs_that_are_no_evidence_are_left_out_and_counted():
    stored_group("runs/good", [1, 3])
    stored_run("runs/again", [0, 3], seed=1)
    stored_run("runs/diverged", [50, float("nan")], seed=2)
    for seed, status in enumerate(["failed", "pruned", None], 3):
        stored_run(f"runs/{status}", [50], status, seed=seed)
    (group,) = ding_like.compare("runs")
    assert group["scores"] == [1, 3]
    assert "Left out of #1: 1 failed, 1 killed, 1 pruned, 1 repeated, 1 without a score." in table("runs")
    assert "No run has finished" in table("runs/None")
    with pytest.raises(UsageError, match="Left out: 1 failed"):
        table("runs/failed")


def test_a_searchs_trials_count_only_when_they_are_named():
    stored_run("sweep/trials/0", [100])
    stored_run("sweep/best/seed-1", [5], seed=1)
    Path("sweep/sweep.json").write_text("{}")
    assert [ding_like.compare(it)[0]["scores"] for it in ("sweep", "sweep/trials")] == [[5], [100]]


def test_other_envs_are_no_rivals_and_other_pipelines_no_seeds():
    stored_run("runs/a", [1], env={"id": "Other"}).write_plan([{"middleware": ["learn"]}])
    stored_run("runs/b", [2]).write_plan([{"middleware": ["learn"]}])
    stored_run("runs/c", [3]).write_plan([{"middleware": ["learn", "bonus"]}])
    groups = ding_like.compare("runs")
    assert [(it["iqm"], len(it["beats"])) for it in groups] == [(1, 0), (3, 1), (2, 1)]
    assert "bonus" in groups[1]["label"]


def test_it_notices_a_setting_without_effect_and_a_seed_with_two_results():
    for name, x, score in [("a", 1, 5), ("b", 2, 5), ("c", 2, 6)]:
        stored_run(f"runs/{name}", [score], weights="same", user={"x": x})
    assert "#1 and #2 ended with the same weights" in table("runs")
    assert "#1 has different scores from one seed" in table("runs")


def test_bad_input_is_named():
    stored_run("run", [1])
    with pytest.raises(UsageError, match="Did you mean 'eval/return'"):
        table("run", metric="eval/retrun")
    with pytest.raises(UsageError, match="nowhere does not exist"):
        table("run", "nowhere")


def test_a_name_is_no_formula_in_the_csv():
    stored_run("=1+1", [1])
    Path("=1+1/config.yaml").unlink()
    assert compare.command(["=1+1"], "eval/return", False, False, True).splitlines()[1].startswith("1,'=1+1,")


def test_curves_follow_a_file_that_grows_and_is_cut():
    folder = stored_run("run", [1, 2, 3])
    curves, path = Curves(folder), Path("run/metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines) + '{"env_step": 40, "eval/return": 4}\nnonsense\n{"env_step": 50, "eval/re')
    assert curves.refresh().curve("eval/return")[1].tolist() == [1, 2, 3, 4]
    path.write_text(lines[0] + "".join(line.replace('n": ', 'n": 1000') for line in lines[1:] * 3))
    assert curves.refresh().curve("eval/return")[1].tolist() == [1, 10002, 10003]
    # Up to format 3 the rows that a resume undid stayed in the file.
    path.write_text("".join(lines) + '{"env_step": 10, "resumed": 1}\n')
    assert Curves(folder, "eval/return").score("eval/return") == 1


def test_a_plot_ends_in_the_tables_figures():
    odd = {"user": {"x": "_$\\oops{$"}}
    folders = [*stored_group("runs/a", [1, 2, 4, 8, 50], **odd), stored_run("runs/b", [0, 0], user={"x": 2})]
    plot.command(["runs"], [], None)
    assert Path("runs/curves.png").exists()
    figure, best = plot.draw(folders, []), ding_like.compare("runs")[0]
    (axes,) = figure.axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[0, best["iqm"]], [0, 0]]
    ends = sorted({y for x, y in axes.collections[0].get_paths()[0].vertices if x == 20})
    assert ends == [best["low"], best["high"]]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["user.x = _$\\oops{$, IQM and 95% interval of 5 runs", "user.x = 2"]
    with pytest.raises(UsageError, match="Did you mean 'eval/return'"):
        plot.draw(folders, ["eval/retrun"])
