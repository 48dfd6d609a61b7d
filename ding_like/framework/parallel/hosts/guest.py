"""`ditask join`: a launcher that adds collectors to a running job, with the code that the job sends it."""

import logging
import tempfile
from contextlib import ExitStack, chdir, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts.agent import Agent
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.hosts.join import dial_any
from ding_like.framework.parallel.hosts.meeting import host_of, listed, saying
from ding_like.framework.parallel.hosts.shipping import unpack_package
from ding_like.framework.parallel.launch.settings import Launch, check_targets
from ding_like.system.clock import Deadline
from ding_like.system.console import console
from ding_like.system.orphan_cleanup import OrphanCleanup
from ding_like.system.package_versions import core_versions
from ding_like.system.process_marks import new_mark
from ding_like.system.signal_wakeup import wait
from ding_like.system.source_digests import own_version

logger = logging.getLogger("ding_like")


@console.held()
def join_as_guest(address: str, launch: Launch) -> None:
    token, deadline = launch.choose_token(), Deadline(launch.start_timeout)
    errors = dict.fromkeys(check_targets(address, "ditask join"), "no answer")
    with saying(lambda: f"the run at {address}."):
        dialled, target = dial_any(launch, token, deadline, errors)
    listen_on, name = launch.address or host_of(dialled.getsockname()), f"the run at {target}"
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(closing(LauncherConnection(lambda: dialled, launch.heartbeat_timeout)))
        connection.send("guest", {"versions": {"ding_like": own_version(), **core_versions()}, "count": launch.workers})
        welcome = _await_welcome(connection, deadline, name)
        orphan_cleanup = OrphanCleanup(new_mark())
        cleanup.callback(orphan_cleanup.dismiss)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ditask-code-")))
        orphan_cleanup.watch_folder(folder)
        unpack_package(welcome["package"], folder)
        cleanup.enter_context(chdir(folder))
        logger.info("Joined %s, as node%s %s.", name, "s" * (launch.workers > 1), listed(welcome["ids"]))
        Agent(
            replace(launch, node_ids=welcome["ids"], address=listen_on), welcome["job"], token, connection, name
        ).serve()
    logger.info("The run has ended.")


def _await_welcome(connection: LauncherConnection, deadline: Deadline, name: str) -> Any:
    while deadline.wait(lambda left: wait([connection], left)):
        for kind, value in connection.take():
            if kind == "welcome":
                return value
            if kind == "over":
                raise value[0]
            raise RunError(f"cannot join {name}: {value}. It needs --elastic, and all its own launchers first.")
    raise RunError(f"{name} has not answered in {deadline.seconds:g} s. Allow more with --start-timeout.")
