"""Lays defaults, preset, script, file and flags over one another, and checks the result."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from easydict import EasyDict
from pydantic import ValidationError

from ding_like.config import resuming
from ding_like.config.algorithms import (
    class_if_any,
    class_named,
    declared,
    presets_for,
    schema_of,
    spelled,
    unused_keys,
)
from ding_like.config.inheriting import inherited
from ding_like.config.layers import merged
from ding_like.config.open_keys import mark_open
from ding_like.config.problems import explain
from ding_like.config.schema import Config, Replay
from ding_like.config.sources import Source, read_layer
from ding_like.config.upgrade import is_stored
from ding_like.errors import ConfigError, suggest
from ding_like.run.options import STORED, current_options
from ding_like.run.plain_config import AS_COMPILED
from ding_like.values import tensors
from ding_like.values.tree import leaves

logger = logging.getLogger("ding_like")

AS_GIVEN = "_as_given"
"""The attribute in which a config keeps the values that the user gave."""
_ONLY_WITH_A_COLLECTOR = (
    *("max_env_step", "env.num", "collect.n_sample", "collect.max_policy_lag"),
    *("replay.size", "replay.warmup", "replay.data_share"),
)
_FOR_SELF_PLAY = {"eval": {"every": 20_000, "episodes": 100}}
"""A rate of wins needs more episodes than a mean return."""


def compile_config(config: Source) -> EasyDict:
    """The checked config, from a mapping or a YAML or JSON file, with `ditask`'s run flags laid over it.

    It seeds torch, so that a module built after it starts alike on every node. It writes nothing.
    """
    options = current_options()
    given = [read_layer(config), *options.layers]
    resolved = resolve(given[0], given[1:])
    refuse_unused(resolved["algo"], given, options.stock)
    _refuse_for_other_clock(resolved, given)
    taken_over = {}
    if resolved["init_from"] and not any(map(is_stored, given)):
        taken_over = inherited(resolved["init_from"], resolved["algo"])
        resolved = resolve(taken_over, given)
    resuming.refuse_changes(dict(options.overrides).get(STORED, {}), resolved)
    if resolved["use"] and not options.stock:
        raise ConfigError("the key `use` adds to the stock pipeline, but this script has its own. Call task.use there.")
    if options.speaks:
        _announce(config, options.overrides)

    envs, asked = resolved["env"]["num"], resolved["collect"]["n_sample"]
    resolved["collect"]["n_sample"] = rounded = -(-asked // envs) * envs
    if rounded != asked and options.speaks:
        logger.warning(
            "collect.n_sample is rounded up from %d to %d, a multiple of env.num (%d).", asked, rounded, envs
        )

    tensors.torch_module().manual_seed(resolved["seed"])
    cfg = EasyDict(resolved)
    vars(cfg)[AS_COMPILED], vars(cfg)[AS_GIVEN] = resolved, merged(*given)
    if not any(map(is_stored, given)):
        mark_open(cfg, merged(taken_over, *given))
    options.compiled.append(cfg)
    return cfg


def resolve(config: Source, overrides: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The checked config, over the defaults and the preset of the algorithm that it names."""
    given = [read_layer(config), *overrides]
    named = merged(*given)
    algo, env = spelled(named.get("algo")), named.get("env")
    kind = class_if_any(algo)
    # A stored config lacks only keys that did not exist yet, and the run went without a preset's values for them.
    presets = presets_for(kind, env.get("id") if isinstance(env, dict) and not is_stored(named) else None)
    defaults = [layer for pair in zip(declared(kind, "config_defaults"), presets, strict=True) for layer in pair]
    if isinstance(agents := named.get("agents"), dict) and agents.get("self_play") not in (None, False):
        defaults.insert(1, _FOR_SELF_PLAY)
    schedules = {"replay": {"beta": Replay().beta.model_dump()}}  # type: ignore[union-attr]
    schema = schema_of(kind)
    try:
        checked = schema.model_validate(merged(schedules, *defaults, *given, {"algo": algo} if algo else {}))
    except ValidationError as error:
        if kind is None and isinstance(algo, str) and any(it["type"] == "extra_forbidden" for it in error.errors()):
            class_named(algo)  # raises the import error: the unknown keys may be that class's
        raise ConfigError("\n".join(explain(problem, schema) for problem in error.errors()[:10])) from None
    _check_together(checked)
    _check_like_declared(checked.user, merged(*defaults).get("user", {}), "user")
    return checked.model_dump()


def refuse_unused(algo: str, layers: Sequence[Mapping[str, Any]], in_stock_pipeline: bool) -> None:
    """Raise if a layer sets a key that the algorithm ignores. A stored config is exempt, as it lists every key."""
    unused = unused_keys(class_if_any(algo), in_stock_pipeline)
    for key, _ in (leaf for layer in layers if not is_stored(layer) for leaf in leaves(merged(layer))):
        if any(f"{key}.".startswith(f"{name}.") for name in unused):
            why = " It learns from fresh rollouts, and has no replay." * (
                key.startswith("replay") and "replay" in unused
            )
            raise ConfigError(f"{algo} does not use the config key {key}, so it would change nothing.{why} Remove it.")


def _refuse_for_other_clock(resolved: Mapping[str, Any], layers: Sequence[Mapping[str, Any]]) -> None:
    is_offline = resolved["max_train_iter"] is not None
    unused = _ONLY_WITH_A_COLLECTOR if is_offline else ("eval.held_out",)
    for key, _ in (leaf for layer in layers if not is_stored(layer) for leaf in leaves(merged(layer))):
        if key.startswith(unused):
            how = (
                "counts gradient steps up to max_train_iter, and collects nothing" if is_offline else "has a collector"
            )
            raise ConfigError(f"the config key {key} would change nothing, since this run {how}. Remove it.")


def _check_like_declared(values: Any, defaults: Any, key: str) -> None:
    """Check the free-form section `user` for misspelt keys and wrong types, where the algorithm has defaults there."""
    if isinstance(defaults, dict) and isinstance(values, dict):
        for name, value in values.items():
            if name in defaults:
                _check_like_declared(value, defaults[name], f"{key}.{name}")
            elif hint := suggest(name, defaults, cutoff=0.75):
                raise ConfigError(f"the algorithm has no config key '{key}.{name}'.{hint}")
    elif isinstance(defaults, int | float) and isinstance(values, str):
        raise ConfigError(f"config key {key} should be like its default {defaults!r}, but is {values!r:.80}.")


def _check_together(checked: Config) -> None:
    if checked.replay.warmup > checked.replay.size:
        raise ConfigError(
            f"replay.warmup ({checked.replay.warmup}) is above replay.size ({checked.replay.size}), "
            "so training would never start. Lower the first or raise the second."
        )
    if (checked.env.shards or 0) > checked.env.num:
        raise ConfigError(f"env.shards ({checked.env.shards}) is above env.num ({checked.env.num}). Lower it.")


def _announce(config: Source, overrides: list[tuple[str, Mapping[str, Any]]]) -> None:
    for source, layer in overrides:
        changes = dict(leaves(dict(layer)))
        if source == STORED:  # a stored config has every key, so show only those that override the script
            script = dict(leaves(read_layer(config)))
            changes = {key: it for key, it in changes.items() if key != "run_dir" and script.get(key, it) != it}
        if changes:
            logger.info("%s: %s", source, _listed(changes))


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in values.items())
