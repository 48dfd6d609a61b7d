"""Which config a resumed run has."""

from collections.abc import Mapping
from typing import Any

from ding_like.config.layers import merged
from ding_like.config.schema import Config
from ding_like.config.sources import plain, read_file
from ding_like.errors import ConfigError, UsageError
from ding_like.run.folder import BEFORE_SCRIPT, CONFIG, RunFolder
from ding_like.run.options import STORED, RunOptions
from ding_like.tree import leaves

AS_COMPILED = "_as_compiled"
FIXED = ("algo", "seed", "env.id", "env.normalize", "model", "replay.size", "replay.nstep")
"""The keys and sections that a checkpoint's state depends on."""


def stored_config(run_dir: str) -> dict[str, Any]:
    """As `compile_config` gave it, since the script will change it again."""
    folder = RunFolder.find(run_dir).path
    # A run that was killed in its first moment has none.
    stored, before = (read_file(path) if path.exists() else {} for path in (folder / CONFIG, folder / BEFORE_SCRIPT))
    return merged(stored, before)


def before_script(cfg: Any) -> dict[str, Any]:
    """The first values of the keys that were changed after `compile_config`."""
    now = plain(cfg)
    return _replaced(plain(vars(cfg).get(AS_COMPILED, now)), now)


def named_run_dir(options: RunOptions) -> str | None:
    named = [layer["run_dir"] for layer in options.layers if isinstance(layer.get("run_dir"), str)]
    return options.run_dir or (named[-1] if named else None)


def take_stored_config(options: RunOptions) -> None:
    """Lay it over the script's, and under the other flags."""
    if (run_dir := named_run_dir(options)) is None:
        raise UsageError("--resume goes on with a stored run. Name its folder with --run-dir.")
    options.run_dir, options.resume = run_dir, True
    options.overrides.insert(0, (STORED, stored_config(run_dir)))


def refuse_changes(stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    then, now = dict(leaves(dict(stored))), dict(leaves(dict(config)))
    if then:  # a run from before a key existed went as its default does
        then = dict(leaves(Config(algo="").model_dump())) | then
    changes = [
        f"{key} is {then[key]!r} there, and {value!r} here"
        for key, value in now.items()
        if (key in FIXED or key.partition(".")[0] in FIXED) and _as_stored(then.get(key, value)) != _as_stored(value)
    ]
    if changes:
        raise ConfigError(f"this config does not fit the run that it resumes: {'; '.join(changes)}. Start a new run.")


def _replaced(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in then if isinstance(then[key], dict) and isinstance(now.get(key), dict)}
    changed = [key for key in then if _as_stored(then[key]) != _as_stored(now.get(key))]
    return {key: _replaced(then[key], now[key]) if key in both else then[key] for key in changed}


def _as_stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
