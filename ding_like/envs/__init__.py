"""Envs, stepped in batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ding_like.envs.batch import make_envs

__all__ = ["make_envs"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that an env worker imports neither the config's schema nor the runtime.
    if name == "make_envs":
        return import_module("ding_like.envs.batch").make_envs
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
