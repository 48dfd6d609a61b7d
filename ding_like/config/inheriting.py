"""The settings that a run takes over from the run which it starts from, so that the weights fit."""

from pathlib import Path
from typing import Any

from ding_like.config.algorithms import class_if_any, schema_of
from ding_like.config.schema import Model, known_keys
from ding_like.config.upgrade import upgraded
from ding_like.errors import ConfigError, UsageError
from ding_like.run.checkpoint import read_parts
from ding_like.run.folder import RunFolder

_FOR_REWARDS = ("scale_returns_to", "clip_reward")


def split_run_name(name: str) -> tuple[str, str]:
    """The folder and the checkpoint that `RUN`, `RUN:best` or `RUN:latest` stands for."""
    path, _, which = name.rpartition(":")
    return (path, which.lower()) if path and which.lower() in ("best", "latest") else (name, "best")


def inherited(run: str, algo: Any, policy: str | None = None) -> dict[str, Any]:
    """A config layer with the run's network and its normalising. `policy` names one of several."""
    try:
        folder = RunFolder.find(Path(split_run_name(run)[0]))
        path = next(filter(Path.exists, map(folder.checkpoint, ("best", "latest"))), folder.checkpoint("latest"))
        saved = read_parts(path, ("config",))
    except UsageError as error:
        raise ConfigError(f"init_from {run!r}: {error}") from None
    config, kind = upgraded(saved["config"]), class_if_any(algo)
    own = config.get("agents", {}).get("settings", {}).get(policy, {})
    model, env = (config[key] | own.get(key, {}) for key in ("model", "env"))
    known = known_keys(schema_of(kind))
    model = Model().model_dump() | model  # a run from before a key existed had its default, and no preset's value
    layer = {"model": {key: it for key, it in model.items() if f"model.{key}" in known}}
    if own.get("algo", config["algo"]) == algo or getattr(kind, "off_policy", True):
        return layer | {"env": {key: env[key] for key in ("normalize", *_FOR_REWARDS) if key in env}}
    # The critic begins anew, and learns best from rewards of a usual size.
    if env["normalize"] is False:
        layer["model"]["scale_inputs"] = False
    return layer | {"env": {"normalize": True if env["normalize"] in (True, "obs") else "reward"}}
