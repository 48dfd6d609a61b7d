"""Checks a DI-engine config against the known keys."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ding_like.compat.keys import INSTEAD, KEYS, NO_EFFECT, ONLY, Key
from ding_like.compat.notices import OTHER_ALGORITHMS, notice
from ding_like.errors import ConfigError, suggest
from ding_like.run.plain_config import MAX_DEPTH

_FREE = re.compile(r"(user|policy\.model|env(?!\.manager\b))\..*|.*\.(cfg_type|import_names)")
"""The env, the model and the script read these themselves."""


def flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    if prefix.count(".") > MAX_DEPTH:
        raise ConfigError(f"a config is nested at most {MAX_DEPTH} levels deep")
    flat: dict[str, Any] = {}
    for name in section:  # not items(), which a key of that name hides in an EasyDict
        key, value = f"{prefix}{name}", section[name]
        flat |= flattened(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def checked(cfg: Mapping[str, Any], seen: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Every key of the config's algorithm, by its dotted name.

    With `seen`, any other key without effect gets a notice, unless it is there with the same value.
    """
    given = flattened(cfg)
    if (algo := given.get("policy.type")) not in tuple(KEYS):
        raise ConfigError(f"the policy type {algo!r} is not supported. {OTHER_ALGORITHMS}")
    return values_of(given, KEYS[algo], seen)


def values_of(
    given: Mapping[str, Any], keys: Mapping[str, Key], seen: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    for name, value in given.items():
        reason = None if name in keys else _why_ignored(name, value, keys)
        if reason and seen is not None and seen.get(name) != value:
            notice(name, reason)
    return {name: valid(name, given.get(name, key.default), key.kind) for name, key in keys.items()}


def valid(name: str, value: Any, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        if value is None:
            raise ConfigError(f"the config needs a value for {name}") from None
        expected = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise ConfigError(f"{name} {expected}, but is {value!r:.80}") from None


def _why_ignored(name: str, value: Any, keys: Mapping[str, Key]) -> str | None:
    """Return why a key is ignored, or None if it needs no notice. Raise if the key would affect DI-engine."""
    if name in ONLY:
        only, instead = ONLY[name]
        if value != only and value is not None:
            raise ConfigError(f"{name} is {value!r:.80}, but only {only!r} is supported. {instead}")
        return None
    for pattern, reason in NO_EFFECT.items():
        if re.fullmatch(pattern, name):
            return reason if value is not None else None
    is_heading = any(key.startswith(f"{name}.") for key in (*keys, "policy.model.", "user."))
    if _FREE.fullmatch(name) or (is_heading and value is None):
        return None
    if is_heading:
        raise ConfigError(f"{name} should hold keys with values, but is {value!r:.80}")
    if any(name in others for others in KEYS.values()):
        return "this algorithm does not read it, in DI-engine either." if value else None
    instead = next((f" {text}" for pattern, text in INSTEAD.items() if re.fullmatch(pattern, name)), "")
    moved = [key for key in keys if key.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = instead or suggest(name, moved, 0) or suggest(name, [*keys, *ONLY], 0.85)
    raise ConfigError(f"the config key {name} is not supported.{hint or ' Remove it. Your own keys go under `user`.'}")
