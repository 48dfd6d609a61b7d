"""Imports the object that a `module:name` string refers to."""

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
