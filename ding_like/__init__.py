"""A reinforcement-learning runtime: one script, any number of workers, the same result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ding_like.entry.compare import compare
    from ding_like.entry.loading import LoadedPolicy, load_policy
    from ding_like.entry.recording import record
    from ding_like.entry.stock import train
    from ding_like.entry.sweep.command import sweep

__all__ = ["LoadedPolicy", "__version__", "compare", "load_policy", "record", "sweep", "train"]
__version__ = "0.1.0"

_HOMES = {
    "LoadedPolicy": "ding_like.entry.loading",
    "compare": "ding_like.entry.compare",
    "load_policy": "ding_like.entry.loading",
    "record": "ding_like.entry.recording",
    "sweep": "ding_like.entry.sweep.command",
    "train": "ding_like.entry.stock",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing any part of the package does not import all of it.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
