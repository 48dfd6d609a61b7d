"""Lays defaults, preset, script, file and flags over one another, and checks the result."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from easydict import EasyDict
from pydantic import ValidationError

from ding_like.config import resuming
from ding_like.config.defaults import ALGORITHMS, BY_KIND
from ding_like.config.layers import merged
from ding_like.config.own_defaults import defaults_of, spelled
from ding_like.config.presets import preset_for
from ding_like.config.problems import explain
from ding_like.config.schema import SECTIONS, Config, Replay
from ding_like.config.sources import Source, read_layer
from ding_like.errors import ConfigError, suggest
from ding_like.run.options import STORED, current_options
from ding_like.values import tensors
from ding_like.values.tree import leaves

logger = logging.getLogger("ding_like")


def compile_config(config: Source) -> EasyDict:
    """The checked config, from a mapping or a YAML or JSON file, with `ditask`'s run flags laid over it.

    It seeds torch, so that a module built after it starts alike on every node. It writes nothing.
    """
    options = current_options()
    given = _given(config)
    family, own = defaults_of(str(merged(*given).get("algo")))
    resolved = resolve(own, given, family)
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
    vars(cfg)[resuming.AS_COMPILED] = resolved
    options.compiled.append(cfg)
    return cfg


def add_stock_defaults(kinds: Sequence[str], cfg: Any, config: Source) -> None:
    """Fit a stock algorithm's `cfg`, which was compiled from `config`, to its env, which has these kinds of spaces."""
    env_id, given = str(cfg.env.id), merged(*_given(config))
    if given.keys() >= SECTIONS:  # a run's stored config, which lacks only keys that did not exist yet
        return
    layers = {kind: BY_KIND[kind].get(cfg.algo, {}) for kind in kinds}
    if preset_for(cfg.algo, env_id):
        layers = {env_id: preset_for(cfg.algo, env_id, stock_only=True)}
    for kind, layer in layers.items():
        added = {}
        for section, values in layer.items():
            for name in [name for name in values if name not in given.get(section, ())]:
                cfg[section][name] = vars(cfg)[resuming.AS_COMPILED][section][name] = values[name]
                added[f"{section}.{name}"] = values[name]
        if added and current_options().speaks:
            logger.info("Defaults for %s: %s", kind, _listed(added))


def _given(config: Source) -> list[Mapping[str, Any]]:
    return [read_layer(config), *current_options().layers]


def resolve(config: Source, overrides: Sequence[Mapping[str, Any]], family: str | None = None) -> dict[str, Any]:
    """The checked config, without loading torch. It has the defaults of the algorithm `family`, or else of `algo`."""
    given = [read_layer(config), *overrides]
    named = merged(*given)
    algo, env = spelled(named.get("algo")), named.get("env")
    given += [{"algo": algo}] * ("algo" in named)
    if isinstance(algo, str) and algo not in ALGORITHMS and ":" not in algo:
        raise ConfigError(
            f"there is no algorithm {algo!r}.{suggest(algo.lower(), ALGORITHMS)} "
            f"Choose {', '.join(ALGORITHMS)}, or your own as module:Class."
        )
    is_whole, family = family is not None or algo in tuple(ALGORITHMS), family or str(algo)
    preset = preset_for(family, str(env.get("id") if isinstance(env, dict) else None))
    schedules = {"replay": {"beta": Replay().beta.model_dump()}}  # type: ignore[union-attr]
    try:
        checked = Config.model_validate(merged(schedules, ALGORITHMS.get(family, {}), preset, *given))
    except ValidationError as error:
        problems = [explain(problem) for problem in error.errors()]
        raise ConfigError("\n".join(problems[:10])) from None

    if is_whole:  # a launcher does not import a user's algorithm, whose defaults may make the keys fit
        _check_together(checked)
    return checked.model_dump()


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
        if source == STORED:  # it holds every key, so only those count that the script has otherwise
            script = dict(leaves(read_layer(config)))
            changes = {key: it for key, it in changes.items() if key != "run_dir" and script.get(key, it) != it}
        if changes:
            logger.info("%s: %s", source, _listed(changes))


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in values.items())
