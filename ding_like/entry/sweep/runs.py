"""A sweep's runs as jobs, which keep their entries in the sweep's folder up to date."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ding_like.entry.compare import refuse_unknown
from ding_like.entry.results.groups import Settings, as_text
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.program import Program, Report
from ding_like.entry.sweep.progress import Progress
from ding_like.entry.sweep.scheduler import Job
from ding_like.entry.sweep.space import grid
from ding_like.entry.sweep.workers import Message
from ding_like.run.folder import RunFolder
from ding_like.run.sweep_folder import Entry, SweepFolder

_SAVE_EVERY_S = 2.0
_LONGEST_NAME = 80


@dataclass
class Sweep:
    """What all its runs share."""

    definition: Definition
    program: Program
    folder: SweepFolder
    progress: Progress
    cores: int

    def on_seeds(self, settings: dict[str, Settings], first_seed: int) -> Iterator["Run"]:
        """The unfinished runs of each named setting. One seed of each comes first, so that early results are of use."""
        seeds = range(first_seed, first_seed + self.definition.seeds)
        entries = [self.folder.entry(f"{name}seed-{it}", own, it) for it in seeds for name, own in settings.items()]
        return (Run(self, it) for it in entries if it.status != "finished" or not (self.folder.path / it.name).exists())

    def on_grid(self) -> Iterator["Run"]:
        variants = grid(self.definition.space)
        named = {_folder_for(number, settings): settings for number, settings in enumerate(variants, 1)}
        return self.on_seeds(named, self.definition.first_seed)


class Run(Job):
    def __init__(self, sweep: Sweep, entry: Entry) -> None:
        self.sweep, self.entry, self.path = sweep, entry, sweep.folder.path / entry.name
        settings = entry.settings | {"seed": entry.seed}
        super().__init__(partial(sweep.program.train, settings, self.path, sweep.cores, sweep.definition.metric))

    def begin(self) -> None:
        self.entry.status, self.entry.error = "running", None
        self.sweep.folder.save()

    def hear(self, report: Report) -> bool:
        self.entry.progress = max(self.entry.progress, round(report.progress, 4))
        self.sweep.progress.draw()
        if time.monotonic() > self.sweep.folder.saved_at + _SAVE_EVERY_S:
            self.sweep.folder.save()
        return False

    def end(self, outcome: Message) -> None:
        entry = self.entry
        if outcome.kind == "returned":
            entry.status, entry.score, entry.steps = (outcome.value[key] for key in ("status", "score", "steps"))
        else:
            entry.status, entry.error = outcome.kind, outcome.value and outcome.value.message.removeprefix("failed: ")
        entry.progress = 1.0 if entry.status == "finished" else entry.progress
        self.sweep.folder.save()
        self.sweep.progress.note_end(entry)
        if entry.status == "finished" and entry.score is None:
            refuse_unknown(self.sweep.definition.metric, [RunFolder(self.path)])


def _folder_for(number: int, settings: Settings) -> str:
    text = ",".join(f"{key.rpartition('.')[2]}={as_text(value)}" for key, value in settings.items())
    name = re.sub(r"[^\w.,=+-]+", "_", text.replace(", ", "-"), flags=re.ASCII)[:_LONGEST_NAME]
    return f"{number}-{name}/" if settings else ""
