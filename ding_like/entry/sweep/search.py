"""A search. Optuna samples the settings, prunes the trials and stores them."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import optuna
from optuna.trial import Trial, TrialState

from ding_like.config.seeds import generator
from ding_like.entry.compare import is_lower_better
from ding_like.entry.sweep.program import Report
from ding_like.entry.sweep.runs import Run, Sweep
from ding_like.entry.sweep.space import Range
from ding_like.entry.sweep.workers import Message
from ding_like.run.folder import RunFolder
from ding_like.run.sweep_folder import STUDY, TRIALS, Entry

_STUDY_NAME = "sweep"
_UNPRUNED_TRIALS, _UNPRUNED_TENTHS = 4, 2
_BEST_PERCENT = 25
"""The median would prune few trials once the sampler has found good settings."""
_RANDOM_TRIALS = 8
_DIGITS = 3


class Search:
    def __init__(self, sweep: Sweep, whole_numbers: set[str], cleanup: ExitStack) -> None:
        self._sweep, self._whole_numbers = sweep, whole_numbers
        cleanup.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        connect = partial(sqlite3.connect, sweep.folder.path / STUDY)  # in a URL, a path would not stay text
        self._storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect})
        cleanup.callback(self._storage.engine.dispose)
        self._study = self._open_study()
        if {it.state for it in self._study.trials} == {TrialState.FAIL}:  # the user has had to mend something
            sweep.folder.entries.clear()
            sweep.folder.save()
            optuna.delete_study(study_name=_STUDY_NAME, storage=self._storage)
            self._study = self._open_study()

    def _open_study(self) -> optuna.Study:
        definition = self._sweep.definition
        return optuna.create_study(
            storage=self._storage,
            study_name=_STUDY_NAME,
            pruner=optuna.pruners.PercentilePruner(_BEST_PERCENT, _UNPRUNED_TRIALS, _UNPRUNED_TENTHS),
            direction="minimize" if is_lower_better(definition.metric, definition.minimize) else "maximize",
            load_if_exists=True,
        )

    def trials(self) -> Iterator[Run]:
        """First the trials that were cut, and then new ones, each sampled when a worker is free for it."""
        stored, study_id = self._study.trials, self._storage.get_study_id_from_name(_STUDY_NAME)
        for past in stored:
            if past.state == TrialState.PRUNED:
                self._mark_pruned(self._sweep.folder.entries[_name_of(past.number)])
            elif past.state == TrialState.RUNNING:
                self._seed_sampler(past.number)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, past.number)
                run = self._run_of(Trial(self._study, trial_id), set(past.intermediate_values))
                if run.entry.status in ("finished", "failed"):
                    run.tell_study()
                else:
                    yield run
        for number in range(len(stored), self._sweep.definition.trials or 0):
            self._seed_sampler(number)
            yield self._run_of(self._study.ask(), set())

    def describe_ranges(self) -> Iterator[str]:
        for key, it in self._sweep.definition.space.items():
            if isinstance(it, Range):
                kind = "whole numbers" if key in self._whole_numbers else "fractions too"
                yield f"{key} from {it.low:g} to {it.high:g}: {kind}, on a {'log' if it.is_log else 'linear'} scale"

    def best(self) -> Entry | None:
        if not self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            return None
        return self._sweep.folder.entries[_name_of(self._study.best_trial.number)]

    def _seed_sampler(self, number: int) -> None:
        """A seed for each trial, so that a resume draws what an unbroken search would."""
        seed = int(generator(self._sweep.definition.first_seed, "search", number).integers(2**32))
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)

    def _run_of(self, trial: Trial, reported: set[int]) -> "_TrialRun":
        definition = self._sweep.definition
        settings = {key: self._suggest(trial, key, values) for key, values in definition.space.items()}
        entry = self._sweep.folder.entry(_name_of(trial.number), settings, definition.first_seed)
        return _TrialRun(self._sweep, entry, trial, reported)

    def _suggest(self, trial: Trial, key: str, values: Range | list[Any]) -> Any:
        if not isinstance(values, Range):  # as text, since Optuna stores no lists or dicts
            return json.loads(trial.suggest_categorical(key, [json.dumps(it) for it in values]))
        low, high, is_log = values
        if key in self._whole_numbers:
            return trial.suggest_int(key, int(low), int(high), log=is_log)
        return _rounded(trial.suggest_float(key, low, high, log=is_log), values)

    def _mark_pruned(self, entry: Entry) -> None:
        """For a sweep that was killed between the verdict and the run's end."""
        if entry.status != "pruned":
            entry.status = "pruned"
            if (path := self._sweep.folder.path / entry.name).exists():
                RunFolder(path).mark("pruned")


class _TrialRun(Run):
    def __init__(self, sweep: Sweep, entry: Entry, trial: Trial, reported: set[int]) -> None:
        super().__init__(sweep, entry)
        self._trial, self._reported, self._is_pruned = trial, reported, False

    def hear(self, report: Report) -> bool:
        super().hear(report)
        if report.tenth is not None and not self._is_pruned:
            if report.tenth not in self._reported:
                self._reported.add(report.tenth)
                self._trial.report(report.value, report.tenth)
            if self._trial.should_prune():
                self._is_pruned = True
                self._trial.study.tell(self._trial, state=TrialState.PRUNED)
        return self._is_pruned

    def end(self, outcome: Message) -> None:
        super().end(outcome)
        if outcome.kind != "interrupted" and not self._is_pruned:
            self.tell_study()

    def tell_study(self) -> None:
        score = self.entry.score
        self._trial.study.tell(self._trial, score, TrialState.FAIL if score is None else None)


def _name_of(number: int) -> str:
    return f"{TRIALS}/{number}"


def _rounded(value: float, within: Range) -> float:
    """With few digits, so that people can read the settings. A narrow range, as from 0.99 to 0.999, keeps more."""
    scale = abs(value) if within.is_log else within.high - within.low
    places = _DIGITS - 1 - int(f"{min(scale, within.high - within.low):e}".partition("e")[2])
    return float(min(max(round(value, places), within.low), within.high))
