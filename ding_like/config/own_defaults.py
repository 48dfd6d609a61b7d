"""The defaults that a user's algorithm brings with it."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ding_like.config.defaults import ALGORITHMS
from ding_like.config.sources import plain
from ding_like.errors import ConfigError
from ding_like.system.import_by_name import find_callable


def defaults_of(algo: str) -> tuple[str, dict[str, Any]]:
    """The algorithm whose defaults and presets `algo` has, and its own, which go over those."""
    (module, _, name), kind = algo.rpartition(":"), None
    if module:
        with suppress(ConfigError):  # a script that builds its policy itself may give any name
            kind = find_callable("__main__" if _is_the_script(module) else module, name, f"algo {algo!r}")
    if (family := spelled(getattr(kind, "config_from", None))) not in (None, *ALGORITHMS):
        raise ConfigError(f"config_from of {algo} is {family!r}, but must be one of {', '.join(ALGORITHMS)}")
    return family or spelled(algo), plain(getattr(kind, "config_defaults", {}))


def spelled(algo: Any) -> Any:
    """A stock algorithm's name may come in any letter case."""
    return algo.lower() if isinstance(algo, str) and algo.lower() in ALGORITHMS else algo


def _is_the_script(module: str) -> bool:
    """Importing that would run it a second time."""
    with suppress(ImportError, ValueError):
        spec, script = find_spec(module), getattr(sys.modules["__main__"], "__file__", None)
        return bool(spec and spec.origin and script and Path(spec.origin).resolve() == Path(script).resolve())
    return False
