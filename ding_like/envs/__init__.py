"""Envs, stepped in batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ding_like.envs.batch import EnvBatch, make_envs
    from ding_like.envs.goals import GoalEnv
    from ding_like.envs.scores import Episode
    from ding_like.envs.spaces import Spaces

__all__ = ["EnvBatch", "Episode", "GoalEnv", "Spaces", "make_envs"]
_HOMES = {"EnvBatch": "batch", "Episode": "scores", "GoalEnv": "goals", "Spaces": "spaces", "make_envs": "batch"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that an env worker imports neither the config's schema nor the runtime.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
