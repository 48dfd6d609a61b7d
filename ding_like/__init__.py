"""A reinforcement-learning runtime: one script, any number of workers, the same result."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

__all__ = ["__version__", "train"]
__version__ = "0.1.0"

train: Callable[..., dict[str, Any]]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing any part of the package does not import all of it.
    if name == "train":
        return import_module("ding_like.entry.stock").train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
