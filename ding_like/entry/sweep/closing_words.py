"""What a sweep says below its table."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from ding_like.entry.results.groups import Settings, label_of
from ding_like.entry.results.statistics import iqm
from ding_like.run.sweep_folder import BEST, SWEEP, TRIALS, Entry, SweepFolder

_MOST_ERRORS = 3


def closing_words(folder: SweepFolder, best: Settings | None) -> Iterator[str]:
    entries = list(folder.entries.values())
    by_error: defaultdict[str, list[str]] = defaultdict(list)
    for entry in entries:
        if entry.error:
            by_error[entry.error.partition("\n")[0]].append(entry.name)
    for error, names in list(by_error.items())[:_MOST_ERRORS]:
        yield f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} failed: {error}"
    if by_error:
        yield f"{SWEEP} has each error in full."
    if best is not None:
        yield from _of_search(entries, best)
        start = f"--main {shlex.quote(main)}" if (main := folder.definition["main"]) else "train"
        yield f"To train with them: ditask {start} --config {shlex.quote(str(folder.path / BEST))}"
    yield f"The sweep is in {folder.path}"


def _of_search(entries: list[Entry], best: Settings) -> Iterator[str]:
    trials = [entry for entry in entries if entry.name.startswith(TRIALS)]
    pruned = [entry for entry in trials if entry.status == "pruned"]
    saved = sum(1 - entry.progress for entry in pruned) / len(trials)
    yield f"Of {len(trials)} trials {len(pruned)} were pruned, which saved {saved:.0%} of their steps."
    yield f"The best settings: {label_of(best)}"
    fresh = [(it.settings, it.score) for it in entries if not it.name.startswith(TRIALS) and it.score is not None]
    if own := [score for settings, score in fresh if settings == best]:
        plain = [score for settings, score in fresh if not settings]
        yield f"On fresh seeds they score {iqm(own):.5g}" + (f", and the defaults {iqm(plain):.5g}." if plain else ".")
