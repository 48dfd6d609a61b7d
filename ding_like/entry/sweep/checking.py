"""Before the first run, refuses a sweep whose config is wrong, or whose keys would change nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ding_like.entry.results.groups import Settings, as_text, that_matter
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.program import Planned, Program
from ding_like.entry.sweep.scheduler import Job, Scheduler
from ding_like.entry.sweep.space import grid, landmarks
from ding_like.errors import ConfigError, suggest

_WHOLE_GRID = ""
_Condition = Callable[[Settings], object]
_MEMORY: tuple[str, _Condition] = "model.rnn", lambda it: it["model.rnn"]
_PRIORITIES: tuple[str, _Condition] = "replay.prioritized", lambda it: it["replay.prioritized"]
_NEEDS: dict[str, tuple[str, _Condition]] = {
    "model.rnn_size": ("model.rnn", lambda it: it["model.rnn"] or it["model.encoder"] == "lstm"),
    "learn.sequence_length": _MEMORY,
    "replay.burn_in": _MEMORY,
    "replay.alpha": _PRIORITIES,
    "replay.beta": _PRIORITIES,
    "replay.data_share": ("data", lambda it: it["data"]),
    "user": ("code of your own that reads it", lambda it: False),
}
"""Keys that the stock code reads only under another setting."""


class Checked(NamedTuple):
    has_default: bool
    """Whether the pipeline also starts without the varied keys."""
    whole_numbers: set[str]
    """The keys that take no fractions."""


def check(definition: Definition, program: Program, scheduler: Scheduler) -> Checked:
    values = landmarks(definition.space)
    first = {key: own[0] for key, own in values.items()} | {"seed": definition.first_seed}
    last = {key: own[-1] for key, own in values.items()} | {"seed": definition.first_seed + 1}
    jobs = [Job(partial(program.plan, settings)) for settings in ({}, first, last)]
    scheduler.run(jobs)
    # A setting that fails in the user's code or env costs only its own runs, so one that starts is enough.
    unvaried, with_first, with_last = (job.result() if job.has_returned else None for job in jobs)
    given = (unvaried or with_first or jobs[-1].result()).given
    if unvaried:
        _refuse_misspelt(list(values), unvaried.settings)

    variants = {key: [first | {key: value} for value in own] for key, own in values.items()}
    variants[_WHOLE_GRID] = [] if definition.trials else grid(definition.space)
    scheduler.run([compiling := Job(partial(program.compile_each, given, variants))])
    configs: dict[str, list[Settings]] = compiling.result()
    for key, own in values.items():
        _refuse_same_runs(key, own, configs[key])
        _refuse_unread(key, [it for some in configs.values() for it in some], program.is_stock)
    if with_first and with_last:
        _refuse_overwritten([key for key in first if first[key] != last[key]], with_first, with_last)
    whole = {key for key in values if _is_whole(key, configs[key], unvaried.settings if unvaried else {})}
    return Checked(unvaried is not None, whole)


def _is_whole(key: str, configs: list[Settings], unvaried: Settings) -> bool:
    """A key of the user's own has no declared type. It is whole if nothing suggests fractions, as 0..1 does."""
    ends: list[Any] = [config.get(key) for config in configs]
    if any(type(end) is not int for end in ends) or type(unvaried.get(key)) is float:
        return False
    return key in unvaried or max(ends) - min(ends) > 1


def _refuse_same_runs(key: str, values: list[Any], configs: list[Settings]) -> None:
    effects = list(map(that_matter, configs))
    for place, effect in enumerate(effects):
        if (earlier := effects.index(effect)) < place:
            raise ConfigError(
                f"{key} = {as_text(values[earlier])} and {as_text(values[place])} give the same result, "
                "so one of them would only repeat the other's runs. Remove it."
            )


def _refuse_unread(key: str, configs: list[Settings], is_stock: bool) -> None:
    if is_stock and not any(map(_names_own_code, configs)):
        for name, (needed, holds) in _NEEDS.items():
            if f"{key}.".startswith(f"{name}.") and not any(map(holds, configs)):
                raise ConfigError(f"{key} would change nothing without {needed}. Add that, or remove the key.")


def _names_own_code(config: Settings) -> bool:
    """Settings for single policies count too, since they may be what a key needs."""
    named = [config["algo"], config["model.module"] or "", config["model.encoder"], *config["use"]]
    return any(":" in it for it in named) or any(key.startswith("agents.settings.") for key in config)


def _refuse_misspelt(keys: list[str], unvaried: Settings) -> None:
    """The section `user` takes any key, so only a near miss shows a mistake."""
    known = [key.removeprefix("user.") for key in unvaried if key.startswith("user.")]
    for key in keys:
        is_new = key.startswith("user.") and not _part(unvaried, key)
        if is_new and (hint := suggest(key.removeprefix("user."), known, cutoff=0.75)):
            raise ConfigError(f"the config has no key {key!r}.{hint} If it is a new one, give it a value with --set.")


def _refuse_overwritten(keys: list[str], first: Planned, last: Planned) -> None:
    for key in keys:
        if _part(first.settings, key) == _part(last.settings, key):
            raise ConfigError(f"{key} would change nothing, since the script sets it after compile_config.")


def _part(settings: Settings, key: str) -> Settings:
    return {name: value for name, value in settings.items() if f"{name}.".startswith(f"{key}.")}
