"""Reads what an algorithm's class says about its config: keys, defaults and presets."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, ValidationError, create_model

from ding_like.config.layers import merged
from ding_like.config.problems import explain
from ding_like.config.schema import Config, Integer, Number
from ding_like.errors import ConfigError, suggest
from ding_like.run.plain_config import plain
from ding_like.system.import_by_name import find_callable
from ding_like.values.tree import nested

STOCK = {
    "ppo": "PPOPolicy",
    "a2c": "A2CPolicy",
    "impala": "IMPALAPolicy",
    "pqn": "PQNPolicy",
    "dqn": "DQNPolicy",
    "qrdqn": "QRDQNPolicy",
    "rainbow": "RainbowPolicy",
    "sac": "SACPolicy",
    "tqc": "TQCPolicy",
    "crossq": "CrossQPolicy",
    "td3": "TD3Policy",
    "mappo": "MAPPOPolicy",
    "qmix": "QMIXPolicy",
    "bc": "BCPolicy",
    "td3bc": "TD3BCPolicy",
    "iql": "IQLPolicy",
}
SECTIONS_BY_SPACES = ("env", "model", "collect", "learn", "replay")
_KINDS_OF_SPACES = ("continuous actions", "discrete actions", "small observations", "large images", "memory")
_SECTIONS_WITH_OWN_KEYS = ("model", "collect", "learn", "replay")
_ONLY_ON_POLICY = ("learn.epochs", "learn.gae_lambda", "learn.recompute_advantage", "learn.train_mode", "model.log_std")
_ONLY_FROM_REPLAY = ("learn.updates", "replay")


class Key(NamedTuple):
    """An algorithm's own config key. `kind` is any type that pydantic can check. It defaults to the default's type."""

    default: Any
    kind: Any = None


def spelled(algo: Any) -> Any:
    """Return a stock algorithm's name in lower case, or `module:Class` unchanged. Raise for any other text."""
    if not isinstance(algo, str) or ":" in algo:
        return algo
    if algo.lower() not in STOCK:
        raise ConfigError(
            f"there is no algorithm {algo!r}.{suggest(algo.lower(), STOCK)} "
            f"Choose {', '.join(STOCK)}, or your own as module:Class."
        )
    return algo.lower()


def class_named(algo: str) -> Any:
    module, _, name = algo.rpartition(":")
    if not module:  # found by name, as a user's class is, since the algorithms import this package
        return getattr(import_module("ding_like.policy"), STOCK[spelled(name)])
    return find_callable("__main__" if _is_the_script(module) else module, name, f"algo {algo!r}")


def class_if_any(algo: Any) -> Any:
    """Return the class that `algo` names, or None. A script that builds its policy itself need not name one."""
    with suppress(ConfigError):
        return class_named(algo) if isinstance(algo, str) else None
    return None


def declared(kind: Any, attribute: str) -> list[dict[str, Any]]:
    """Return a class attribute's two layers: that of the stock algorithm which `kind` extends, and `kind`'s own."""
    family = getattr(kind, "config_from", None)
    if family is not None and str(family).lower() not in STOCK:
        raise ConfigError(f"config_from of {kind.__name__} is {family!r}, but must be one of {', '.join(STOCK)}")
    own = getattr(kind, attribute, {})
    is_inherited = any(own is getattr(class_named(name), attribute) for name in STOCK)
    own = {} if is_inherited else plain(own)
    if attribute == "config_defaults":  # a key that the class declares again overrides its base's default
        stock = _stock_keys()
        defaults = {name: it.default for name, it in _own_keys(kind).items() if it is not stock.get(name)}
        own = merged(nested({name: it for name, it in defaults.items() if name in stock or type(it) is dict}), own)
    return [plain(getattr(class_named(family), attribute)) if family else {}, own]


def presets_for(kind: Any, env_id: Any) -> list[dict[str, Any]]:
    """Return the inherited preset and the class's own. Each is the first whose pattern matches the id, or empty."""

    def matches(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in (str(env_id), str(env_id).rpartition(":")[2]))

    layers = declared(kind, "config_presets")
    return [next((preset for pattern, preset in presets.items() if matches(pattern)), {}) for presets in layers]


@cache
def schema_of(kind: Any) -> type[Config]:
    """Build the class's config schema. It includes every stock algorithm's keys, since a script may read those."""
    keys = _stock_keys() | _own_keys(kind)
    sections: dict[str, Any] = {}
    for section in _SECTIONS_WITH_OWN_KEYS:
        fields: dict[str, Any] = {
            name.partition(".")[2]: (_type_of(key), Field(key.default, validate_default=True))
            for name, key in keys.items()
            if name.startswith(f"{section}.")
        }
        base: Any = Config.model_fields[section].annotation
        model = create_model(base.__name__, __base__=base, **fields)
        sections[section] = model, Field(default_factory=model)
    return create_model("Config", __base__=Config, **sections)


def unused_keys(kind: Any, in_stock_pipeline: bool) -> set[str]:
    """The keys and sections that would change nothing. A class that declares no keys itself may read any."""
    if "config_keys" not in getattr(kind, "__dict__", ()):
        return set()
    unused = set(_stock_keys())
    if in_stock_pipeline:
        unused.update(_ONLY_ON_POLICY if kind.off_policy else _ONLY_FROM_REPLAY)
        unused.add("model.log_std" if kind.needs_eps else "collect.eps")
    return unused - _own_keys(kind).keys()


def defaults_by_spaces(kind: Any, env_id: Any, spaces: list[str]) -> dict[str, Any]:
    """What the class adds for these kinds of spaces. A preset wins over it, and so do a subclass's defaults."""
    _check_by_spaces(kind)
    if any(presets_for(kind, env_id)):
        return {}
    inherited, own = (merged(*(it.get(name, {}) for name in spaces)) for it in declared(kind, "config_by_spaces"))
    stronger = declared(kind, "config_defaults")[1]
    left = {
        top: {key: it for key, it in keys.items() if key not in stronger.get(top, ())}
        for top, keys in inherited.items()
    }
    return merged(left, own)


def _check_by_spaces(kind: Any) -> None:
    for name, layer in declared(kind, "config_by_spaces")[1].items():
        if name not in _KINDS_OF_SPACES or not layer.keys() <= set(SECTIONS_BY_SPACES):
            raise ConfigError(
                f"config_by_spaces of {kind.__name__} has {name!r}: {layer!r:.80}. It takes "
                f"{', '.join(map(repr, _KINDS_OF_SPACES))}, each with the sections {', '.join(SECTIONS_BY_SPACES)}."
            )
        try:
            schema_of(kind)(algo="", **layer)
        except ValidationError as error:
            problem = explain(error.errors()[0], schema_of(kind))
            raise ConfigError(f"in config_by_spaces of {kind.__name__}, {problem}") from None


@cache
def _stock_keys() -> dict[str, Key]:
    return {name: key for it in map(class_named, STOCK) for name, key in _own_keys(it).items()}


def _own_keys(kind: Any) -> dict[str, Key]:
    """Return the keys that the class, its base classes and its `config_from` algorithm declare."""
    family = [class_named(kind.config_from)] if getattr(kind, "config_from", None) else []
    classes = [base for it in (*family, kind) for base in reversed(getattr(it, "__mro__", ()))]
    keys: dict[str, Key] = {name: key for it in classes for name, key in vars(it).get("config_keys", {}).items()}
    for name, key in keys.items():
        section, _, rest = name.partition(".")
        if section not in _SECTIONS_WITH_OWN_KEYS or not rest.isidentifier() or not isinstance(key, Key):
            raise ConfigError(
                f"config_keys of {kind.__name__} has {name!r}: {key!r}. Write it as in 'learn.atoms': Key(51), "
                f"in one of the sections {', '.join(_SECTIONS_WITH_OWN_KEYS)}."
            )
    return keys


def _type_of(key: Key) -> Any:
    usual: Mapping[type, Any] = {int: Integer, float: Number, type(None): Any}
    return usual.get(type(key.default), type(key.default)) if key.kind is None else key.kind


def _is_the_script(module: str) -> bool:
    """True if the module is the running script, which an import would run a second time."""
    with suppress(ImportError, ValueError):
        spec, script = find_spec(module), getattr(sys.modules["__main__"], "__file__", None)
        return bool(spec and spec.origin and script and Path(spec.origin).resolve() == Path(script).resolve())
    return False
