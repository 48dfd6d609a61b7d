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
    first, last = ({key: own[place] for key, own in values.items()} for place in (0, -1))
    plans = [Job(partial(program.plan, it)) for it in [{}, *[first, last] * bool(values)]]
    scheduler.run(plans)
    # A setting that fails in the user's code or env costs only its own runs, so one that starts is enough.
    started: list[Planned] = [job.result() for job in plans if job.outcome.kind == "returned"]
    given = (started[0] if started else plans[-1].result()).given

    one_by_one = [first | {key: value} for key, own in values.items() for value in own]
    variants = one_by_one + ([] if definition.trials else grid(definition.space))
    scheduler.run([compiling := Job(partial(program.compile_each, given, variants))])
    configs: list[Settings] = compiling.result()

    remaining, whole_numbers = iter(configs), set()
    for key, own in values.items():
        alone = [next(remaining) for _ in own]
        _refuse_same_runs(key, own, alone)
        _refuse_unread(key, configs, program.is_stock)
        if all(type(config.get(key)) is int for config in alone):
            whole_numbers.add(key)
    if has_default := plans[0].outcome.kind == "returned":
        _refuse_misspelt(list(values), started[0].settings)
    if values and all(job.outcome.kind == "returned" for job in plans[1:]):
        _refuse_overwritten([key for key in values if first[key] != last[key]], *started[-2:])
    return Checked(has_default, whole_numbers)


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
