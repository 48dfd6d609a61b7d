"""Defaults that depend on the env's spaces, which are known only after the config has been compiled."""

import logging
from collections.abc import Mapping
from typing import Any

from easydict import EasyDict

from ding_like.config.algorithms import SECTIONS_BY_SPACES
from ding_like.config.layers import merged
from ding_like.run.options import current_options
from ding_like.run.plain_config import AS_COMPILED

logger = logging.getLogger("ding_like")


class _Section(EasyDict):  # type: ignore[misc]
    """A config section that knows its open keys: those which the user has neither given nor assigned."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self:
            _open_in(self).discard(name)
        super().__setattr__(name, value)

    __setitem__ = __setattr__


def mark_open(cfg: Any, given: Mapping[str, Any]) -> None:
    for name in SECTIONS_BY_SPACES:
        cfg[name] = _Section(cfg[name])
        vars(cfg[name])["_open"] = set(cfg[name]) - set(given.get(name, ()))


def close_all(cfg: Any) -> None:
    for section in cfg.values():
        _open_in(section).clear()


def fill_open(cfg: Any, defaults: Mapping[str, Any], reason: str) -> None:
    added = []
    for section, values in defaults.items():
        for name in [name for name in values if name in _open_in(cfg[section])]:
            value = merged({name: cfg[section][name]}, {name: values[name]})[name]
            cfg[section][name] = vars(cfg).get(AS_COMPILED, cfg)[section][name] = value
            _open_in(cfg[section]).add(name)  # a default is no assignment
            added.append(f"{section}.{name} = {values[name]!r}")
    if added and current_options().speaks:
        logger.info("Defaults for %s: %s", reason, ", ".join(added))


def _open_in(section: Any) -> set[str]:
    found: set[str] = getattr(section, "__dict__", {}).get("_open", set())
    return found
