"""Which config a resumed run has."""

from collections.abc import Mapping
from typing import Any

from ding_like.config.sources import read_file
from ding_like.errors import ConfigError, UsageError
from ding_like.run.folder import CONFIG, RunFolder
from ding_like.run.options import RunOptions
from ding_like.tree import leaves

SOURCE = "--resume"
FIXED = ("algo", "seed", "env.id", "env.normalize", "model", "replay.size")
"""The keys and sections that a checkpoint's state depends on."""


def stored_config(run_dir: str) -> dict[str, Any]:
    path = RunFolder.find(run_dir).path / CONFIG
    return read_file(path) if path.exists() else {}  # a run that was killed in its first moment has none


def take_stored_config(options: RunOptions) -> None:
    """Lay it over the script's, and under the other flags."""
    named = [layer["run_dir"] for _, layer in options.overrides if isinstance(layer.get("run_dir"), str)]
    if (run_dir := options.run_dir or (named[-1] if named else None)) is None:
        raise UsageError("--resume goes on with a stored run. Name its folder with --run-dir.")
    options.run_dir, options.resume = run_dir, True
    options.overrides.insert(0, (SOURCE, stored_config(run_dir)))


def refuse_changes(stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    then, now = dict(leaves(dict(stored))), dict(leaves(dict(config)))
    changes = [
        f"{key} is {then[key]!r} there, and {value!r} here"
        for key, value in now.items()
        if (key in FIXED or key.partition(".")[0] in FIXED) and _as_stored(then.get(key, value)) != _as_stored(value)
    ]
    if changes:
        raise ConfigError(f"this config does not fit the run that it resumes: {'; '.join(changes)}. Start a new run.")


def _as_stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
