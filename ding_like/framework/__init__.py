"""The runtime: it runs a list of middleware in one process or over several, and knows no algorithm."""

from ding_like.framework.context import Context, OfflineRLContext, OnlineRLContext
from ding_like.framework.parallel import Parallel
from ding_like.framework.parallel.roles import Role
from ding_like.framework.tags import tag
from ding_like.framework.tasks import Task, task

__all__ = ["Context", "OfflineRLContext", "OnlineRLContext", "Parallel", "Role", "Task", "tag", "task"]
