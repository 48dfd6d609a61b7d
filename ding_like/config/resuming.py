"""Which config a resumed run has."""

import logging
from collections.abc import Mapping
from typing import Any

from ding_like.config.layers import merged
from ding_like.config.schema import Config
from ding_like.config.sources import read_as_written, read_file
from ding_like.config.upgrade import is_from_earlier_version, upgraded
from ding_like.errors import ConfigError, UsageError
from ding_like.run.checkpoint import read_parts
from ding_like.run.folder import BEFORE_SCRIPT, CONFIG, RunFolder
from ding_like.run.options import STORED, RunOptions
from ding_like.run.plain_config import as_stored, plain
from ding_like.values.tree import leaves

logger = logging.getLogger("ding_like")

FIXED = (
    *("algo", "seed", "use", "model", "replay.size", "replay.nstep", "replay.hindsight"),
    *("env.id", "env.normalize", "env.scale_returns_to", "env.take_over_wrappers", "env.step_info_keys"),
    *("agents.policies", "agents.train", "agents.tell_apart"),
)
"""The keys and sections that a checkpoint's state depends on."""


def stored_config(run_dir: str) -> dict[str, Any]:
    """Return a run's config from a checksummed file, without the changes that its script will make again."""
    folder = RunFolder.find(run_dir)
    if not folder.checkpoint("latest").exists():
        return merged(*(_read_if_intact(folder, name) for name in (CONFIG, BEFORE_SCRIPT)))
    saved = read_parts(folder.checkpoint("latest"), ("config", "before_script"))
    config = upgraded(saved.get("config", {}))
    _mention_edits(folder, config)
    if (
        "before_script" not in saved and (folder.path / BEFORE_SCRIPT).exists()
    ):  # before format 4, only this file had those values
        return merged(config, read_file(folder.path / BEFORE_SCRIPT))
    return merged(config, saved.get("before_script", {}))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that differ between two whole configs, with their values `now`."""
    old, new = dict(leaves(plain(then))), dict(leaves(plain(now)))
    keys = [key for key in new | old if key != "run_dir" and as_stored(old.get(key)) != as_stored(new.get(key))]
    return {key: new.get(key) for key in keys}


def _read_if_intact(folder: RunFolder, name: str) -> dict[str, Any]:
    if not (path := folder.path / name).exists():  # a run that was killed in its first moment has no config
        return {}
    layer = read_as_written(path)
    if not (folder.is_intact(name) or is_from_earlier_version(read_as_written(folder.path / CONFIG))):
        raise UsageError(
            f"{path} has changed since the run wrote it, and there is no checkpoint to take the settings from. "
            "Check the file, and start a new run from it with --config."
        )
    return upgraded(layer)


def _mention_edits(folder: RunFolder, config: Mapping[str, Any]) -> None:
    try:
        found = differences(config, read_file(folder.path / CONFIG))
    except ConfigError as error:
        logger.warning("The run goes on with its checkpoint's settings: %s", error)
        return
    if found:
        listed = ", ".join(f"{key}={value!r}" for key, value in list(found.items())[:10])
        logger.warning(
            "The run goes on with its checkpoint's settings, not with %s, which has %s. --set changes a setting.",
            *(CONFIG, listed),
        )


def named_run_dir(options: RunOptions) -> str | None:
    named = [layer["run_dir"] for layer in options.layers if isinstance(layer.get("run_dir"), str)]
    return options.run_dir or (named[-1] if named else None)


def take_stored_config(options: RunOptions) -> None:
    """Add the run's stored config to the overrides. It wins over the script's config, and the flags win over it."""
    if (run_dir := named_run_dir(options)) is None:
        raise UsageError("--resume goes on with a stored run. Name its folder with --run-dir.")
    options.run_dir, options.resume = run_dir, True
    options.overrides.insert(0, (STORED, stored_config(run_dir)))


def refuse_changes(stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    then, now = dict(leaves(upgraded(dict(stored)))), dict(leaves(dict(config)))
    if then:  # a key that did not exist yet counts as its default
        then = dict(leaves(Config(algo="").model_dump())) | then
    fixed = tuple(f"{key}." for key in FIXED)
    changes = [
        f"{key} is {then[key]!r} there, and {value!r} here"
        for key, value in now.items()
        if f"{key}.".startswith(fixed) and as_stored(then.get(key, value)) != as_stored(value)
    ]
    if then and (then["max_train_iter"] is None) != (now.get("max_train_iter") is None):
        changes.append("only one of them has max_train_iter, and so no collector")
    if "agents.self_play" in now and any(key.startswith("agents.self_play.") for key in then):
        changes.append("agents.self_play is on there, and off here")
    if changes:
        raise ConfigError(f"this config does not fit the run that it resumes: {'; '.join(changes)}. Start a new run.")
