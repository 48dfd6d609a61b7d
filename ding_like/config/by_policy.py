"""The config of each policy of a run with several agents."""

import math
from collections.abc import Mapping
from typing import Any

from easydict import EasyDict

from ding_like.config.algorithms import class_if_any, schema_of
from ding_like.config.inheriting import inherited
from ding_like.config.layers import merged
from ding_like.config.open_keys import mark_open
from ding_like.config.resolve import AS_GIVEN, refuse_unused, resolve
from ding_like.config.schema import known_keys
from ding_like.config.upgrade import is_stored
from ding_like.errors import ConfigError
from ding_like.run.options import current_options
from ding_like.run.plain_config import AS_COMPILED, as_stored, plain
from ding_like.values.tree import leaves

_OWN = (
    *("algo", "model", "learn", "replay", "user", "collect.eps"),
    *("env.normalize", "env.clip_reward", "env.scale_returns_to"),
)
"""What a policy may have of its own. All policies share the rest, since they play in the same envs."""


def config_for(cfg: Any, name: str, algo: str | None) -> Any:
    """The keys that the user gave the run, under the policy's `agents.settings`, over its own algorithm's defaults."""
    run = plain(cfg)
    own = merged({"algo": algo} if algo else {}, run["agents"]["settings"].get(name, {}))
    if shared := [key for key, _ in leaves(own) if not _is_own(key)]:
        raise ConfigError(
            f"agents.settings.{name} has {shared[0]}, which all policies share. A policy has its own {', '.join(_OWN)}."
        )
    given = merged(vars(cfg).get(AS_GIVEN, run), _differences(run, vars(cfg).get(AS_COMPILED, run)))
    was_stored, known = is_stored(given), known_keys(schema_of(class_if_any(own.get("algo", run["algo"]))))
    if run["init_from"] and not was_stored:
        given = merged(inherited(run["init_from"], own.get("algo", run["algo"]), name), given)
    for section in ("model", "collect", "learn", "replay"):
        given[section] = {key: it for key, it in given.get(section, {}).items() if f"{section}.{key}" in known}
    try:
        resolved = resolve(merged(given, {"algo": run["algo"], "env": {"id": run["env"]["id"]}}), [own])
        if not was_stored:
            refuse_unused(resolved["algo"], [own], current_options().stock)
    except ConfigError as error:
        raise ConfigError(f"for the policy {name!r}, {error}") from None
    given = merged(given, own)
    if "updates" not in given["learn"]:  # as many for each env step as its algorithm would take alone
        scaled = resolved["learn"]["updates"] * run["collect"]["n_sample"] / resolved["collect"]["n_sample"]
        resolved["learn"]["updates"] = math.floor(scaled) or 1
    own_cfg = EasyDict(merged(resolved, _shared_part(run)))
    if not was_stored:
        mark_open(own_cfg, given)
    return own_cfg


def has_agents(cfg: Any) -> bool:
    """Whether the config is that of a run with several agents, or of one of its policies. `Policies` lists them all."""
    return bool(cfg.agents.policies)


def is_new_run(cfg: Any) -> bool:
    return not is_stored(vars(cfg).get(AS_GIVEN, plain(cfg)))


def note_in_run_config(cfg: Any, key: str, values: Mapping[str, Any]) -> None:
    """Add entries under `agents` that were chosen for the user, so that the stored config has them for a resume."""
    for config in (cfg, vars(cfg).get(AS_COMPILED, cfg)):
        config["agents"][key] = merged(plain(config["agents"][key]), values)


def own_settings(cfg: Any, own_cfg: Any) -> dict[str, Any]:
    """What tells a policy's config from the run's."""
    return _differences(plain(own_cfg), plain(cfg))


def _differences(ours: dict[str, Any], theirs: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in ours.items():
        if depth > 1 and isinstance(value, dict) and isinstance(theirs.get(key), dict):
            found |= {key: inner} if (inner := _differences(value, theirs[key], depth - 1)) else {}
        elif key not in theirs or as_stored(value) != as_stored(theirs[key]):
            found[key] = value
    return found


def _shared_part(run: dict[str, Any]) -> dict[str, Any]:
    shared = {top: value for top, value in run.items() if not _is_own(top)}
    env = {key: it for key, it in run["env"].items() if not _is_own(f"env.{key}")}
    return shared | {"env": env, "collect": {key: run["collect"][key] for key in ("n_sample", "max_policy_lag")}}


def _is_own(key: str) -> bool:
    return any(f"{key}.".startswith(f"{own}.") for own in _OWN)
