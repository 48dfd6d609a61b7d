"""The runtime: it runs a list of middleware in one process or over several, and knows no algorithm."""

from ding_like.framework.context import Context, OfflineRLContext, OnlineRLContext
from ding_like.framework.parallel import Parallel
from ding_like.framework.parallel.roles import Role, Seat
from ding_like.framework.tags import tag
from ding_like.framework.tasks import Task, task
from ding_like.values.packing import Journal, Snapshot

__all__ = [
    "Context",
    "Journal",
    "OfflineRLContext",
    "OnlineRLContext",
    "Parallel",
    "Role",
    "Seat",
    "Snapshot",
    "Task",
    "tag",
    "task",
]
