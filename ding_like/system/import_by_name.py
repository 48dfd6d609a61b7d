"""Imports the object that a `module:name` string refers to."""

import inspect
from importlib import import_module
from typing import Any

from ding_like.errors import ConfigError, suggest


def import_named(module_name: str, what: str) -> Any:
    """Import a module. `what` tells errors where the name came from. An error inside the module passes unchanged."""
    if not all(part.isidentifier() or part.replace("-", "_").isalnum() for part in module_name.split(".")):
        raise ConfigError(
            f"{what}: {module_name!r} is no module name. Write it with dots, and give its folder as --package."
        )
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"{what}: there is no module {module_name!r}. Check its name, or give its folder as --package."
        ) from None


def find_callable(module_name: str, name: str, what: str) -> Any:
    module = import_named(module_name, what)
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise ConfigError(
            f"{what}: the module {module_name!r} has no function or class {name!r}.{suggest(name, known)}"
        )
    return found


def call_by_name(name: str, key: str, **offered: Any) -> Any:
    """Call the `module:name` that the config's `key` gives, with those of `offered` that its signature names."""
    module, _, attribute = name.rpartition(":")
    found = find_callable(module, attribute, f"{key} {name!r}")
    parameters = inspect.signature(found).parameters.values()
    plain = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    if unknown := [it.name for it in plain if it.default is it.empty and it.name not in offered]:
        raise ConfigError(
            f"{key} {name!r} needs the argument {unknown[0]!r}, but can be given only {', '.join(offered)}. "
            "Read settings of your own from cfg.user."
        )
    return found(**{it.name: offered[it.name] for it in plain if it.name in offered})
