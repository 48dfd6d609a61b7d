"""DI-engine calls that do nothing here, because the runtime does their work."""

from typing import Any

from ding_like.compat.notices import notice
from ding_like.framework import task
from ding_like.framework.tags import Middleware


def ding_init(cfg: Any) -> None:
    """The run folder and its TensorBoard files are made when the task runs."""


def nstep_reward_enhancer(cfg: Any) -> Middleware:
    """`data_pusher` joins `policy.nstep` steps, across the ends of rollouts too."""
    return task.void()


def ContextExchanger(skip_n_iter: int = 1, storage_loader: object = None) -> Middleware:
    """Fields travel between the roles in tickets and replies."""
    notice("ContextExchanger", "the roles exchange their fields by themselves.")
    return task.void()


def ModelExchanger(model: object, model_loader: object = None) -> Middleware:
    """The weights travel as a field."""
    notice("ModelExchanger", "the policy's weights reach every role by themselves.")
    return task.void()


def FileStorageLoader(*args: object, **kwargs: object) -> None:
    """Large fields travel as raw arrays."""
    notice("FileStorageLoader", "large fields need no files.")


def FileModelLoader(*args: object, **kwargs: object) -> None:
    """Do nothing, since large weights travel as raw arrays."""
    notice("FileModelLoader", "large weights need no files.")
