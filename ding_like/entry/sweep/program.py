"""The pipeline that a sweep runs, and the jobs that a worker's process does with it."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ding_like.config.resolve import AS_GIVEN, compile_config
from ding_like.config.resuming import take_stored_config
from ding_like.config.schedule import clock_of
from ding_like.entry.calling import call_main, call_stock, in_package, run_here
from ding_like.entry.results.curves import Curves
from ding_like.entry.results.groups import Settings
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.space import layers_of
from ding_like.errors import UsageError
from ding_like.framework.tasks import PlanShown
from ding_like.run.folder import SUMMARY, RunFolder
from ding_like.run.options import RunOptions, using_options
from ding_like.run.plain_config import plain
from ding_like.run.rows import Row
from ding_like.values.tree import leaves

_REPORT_EVERY_S = 0.5
_SettingsByKey = dict[str, list[Settings]]


class Report(NamedTuple):
    progress: float
    """The share of the run's steps that is done."""
    tenth: int | None = None
    """Set in the first report with the metric's `value` after each tenth of the run."""
    value: float = 0.0


Ask = Callable[[Report], bool]
"""Sends a report to the sweep, and returns True if the run is to be pruned."""


class Planned(NamedTuple):
    given: dict[str, Any]
    """The script's config with the sweep's laid over it, without defaults."""
    settings: Settings
    """The whole config when `task.run()` is called."""


@dataclass
class Program:
    main: Callable[[], object]
    is_stock: bool
    package: Path
    config: Mapping[str, Any]
    from_caller: dict[str, Any]
    """What the config names as `__main__:name`. A worker can import nothing from a notebook."""
    env_specs: list[Any]
    """Gymnasium's entries for the ids in the config, which the caller may have registered."""

    @classmethod
    def of(cls, definition: Definition, package: Path, main: object) -> "Program":
        """If `main` is a function, it is the one that the definition names."""
        by_name = partial(call_main, definition.main) if definition.main else partial(call_stock, {})
        texts = set(_texts_in([definition.config, definition.vary, (definition.main or "").replace(".", ":")]))
        caller, registry = vars(sys.modules["__main__"]), getattr(sys.modules.get("gymnasium"), "registry", {})
        return cls(
            main if callable(main) else by_name,
            definition.main is None,
            package,
            definition.config,
            {name: value for name, value in caller.items() if f"__main__:{name}" in texts},
            [registry[text] for text in texts if text in registry],
        )

    def plan(self, settings: Settings, ask: Ask) -> Planned:
        """Run `main` up to its `task.run()`."""
        options = self._options(settings, plan_workers=1)
        try:
            run_here(partial(self._call, self.main), options)
        except PlanShown:
            if not options.compiled:
                raise UsageError(
                    "a sweep sets keys of a config, but main has none. Call compile_config in it."
                ) from None
            return Planned(vars(options.compiled[-1])[AS_GIVEN], dict(leaves(plain(options.compiled[-1]))))
        raise UsageError("main returned without calling task.run(), so there is nothing to sweep")

    def compile_each(self, given: dict[str, Any], variants: _SettingsByKey, ask: Ask) -> _SettingsByKey:
        def compiled(settings: Settings) -> Settings:
            with using_options(RunOptions(overrides=layers_of(settings), stock=self.is_stock, speaks=False)):
                return dict(leaves(plain(compile_config(given))))

        found: _SettingsByKey = {}
        self._call(lambda: found.update({name: list(map(compiled, own)) for name, own in variants.items()}))
        return found

    def train(self, settings: Settings, run_dir: Path, cores: int, metric: str, ask: Ask) -> dict[str, Any]:
        """Start or resume a run, and return its `status`, `score` and `steps`."""
        options, folder = self._options(settings, run_dir=str(run_dir), cores=cores), RunFolder(run_dir)
        if folder.checkpoint("latest").exists():
            take_stored_config(options)
        elif run_dir.exists():  # it has saved nothing, and its pipeline may be unable to resume
            shutil.rmtree(run_dir)
        options.asks_to_prune = _Reporter(options, metric, ask)
        run_here(partial(self._call, self.main), options, _outlast_env_crashes(options))
        folder = options.folder or folder
        summary = folder.read_json(SUMMARY)
        steps = summary.get("env_step") or summary.get("train_iter")
        return {"status": summary["status"], "score": Curves(folder, metric).score(metric), "steps": steps}

    def _options(self, settings: Settings, **options: Any) -> RunOptions:
        return RunOptions(overrides=[("sweep", self.config), *layers_of(settings)], **options)

    def _call(self, fn: Callable[[], object]) -> None:
        vars(sys.modules["__main__"]).update(self.from_caller)
        for spec in self.env_specs:
            sys.modules["gymnasium"].registry.setdefault(spec.id, spec)
        try:
            in_package(self.package, fn)
        except SystemExit as end:
            if end.code:
                raise


class _Reporter:
    def __init__(self, options: RunOptions, metric: str, ask: Ask) -> None:
        self._options, self._metric, self._ask = options, metric, ask
        self._tenth, self._due_at = 0, 0.0
        self._values: list[float] = []

    def __call__(self, row: Row) -> bool:
        clock, budget = clock_of(self._options.compiled[-1])
        progress = min(row.get(clock, 0) / budget, 1)
        if self._metric in row:
            self._values.append(row[self._metric])
            if self._tenth < (tenth := int(10 * progress)) < 10:
                value = self._values[-1] if self._metric.startswith("eval/") else fmean(self._values)
                self._tenth, self._values = tenth, []
                return self._ask(Report(progress, tenth, value))
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + _REPORT_EVERY_S
            return self._ask(Report(progress))
        return False


def _outlast_env_crashes(options: RunOptions) -> str | None:
    if sys.platform != "linux":
        return None
    from ding_like.framework.parallel.launch.single_process import continue_in_child

    try:
        return continue_in_child(options)
    except SystemExit as end:  # in the parent, which has nothing to tell the sweep
        os._exit(int(end.code or 0))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)
