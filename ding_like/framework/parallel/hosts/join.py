"""The joining launcher's side of the start: it finds the first launcher and connects to it."""

import itertools
import ssl
import time

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.hosts.meeting import flags_for_all, listed, saying
from ding_like.framework.parallel.launch.node_group import Order
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.transport.tls import HANDSHAKE_S, LAUNCHER, Refused, dial, redial_pause_s
from ding_like.system.clock import Deadline
from ding_like.system.interrupts import Interrupted
from ding_like.system.signal_wakeup import wait
from ding_like.system.source_digests import own_version


def join(launch: Launch, token: bytes) -> tuple[LauncherConnection, str, Order]:
    """Connect to the first launcher and wait for its first order. Return the connection, its name and the order."""
    deadline = Deadline(launch.start_timeout)
    errors = dict.fromkeys(launch.targets, "no answer")
    with saying(lambda: f"the first launcher, at {_tried(errors)}."):
        dialled, target = dial_any(launch, token, deadline, errors)
    connection = LauncherConnection(lambda: dialled, launch.heartbeat_timeout)
    name = f"the first launcher, at {target},"
    own = {"ids": launch.ids, "size": launch.size, "roles": launch.options.roles, "flags": flags_for_all(launch)}
    connection.send("hello", {"version": own_version(), "address": launch.advertise or launch.address, **own})
    absence = f"{name} has not answered."
    try:
        while deadline.wait(lambda left: wait([connection], left)):
            for kind, value in connection.take():
                match kind:
                    case "start":
                        return connection, name, value
                    case "waiting":
                        absence = value
                    case "over":
                        raise value[0] or Interrupted(value[1])
                    case "lost":
                        raise RunError(f"{name} is lost: {value}.")
        raise RunError(f"gave up after {launch.start_timeout:g} s: {absence}")
    except BaseException:
        connection.close()
        raise


def dial_any(launch: Launch, token: bytes, deadline: Deadline, errors: dict[str, str]) -> tuple[ssl.SSLSocket, str]:
    """Try the addresses in `errors` in turn until one answers, and note there why each has failed."""
    for attempt, target in enumerate(itertools.cycle(list(errors))):
        if (left := deadline.left_s) <= 0:
            break
        try:
            return dial(target, token, LAUNCHER, min(left, HANDSHAKE_S)), target
        except Refused as reason:
            raise RunError(f"cannot join the launcher at {target}: {reason}.") from None
        except (OSError, UnicodeError) as error:
            errors[target] = getattr(error, "strerror", None) or str(error) or "it hung up"
        time.sleep(redial_pause_s(attempt))
    raise RunError(
        f"gave up on the first launcher after {launch.start_timeout:g} s: nobody answers at {_tried(errors)}. "
        f"It needs {'the same --world-size' if launch.joins else '--elastic'}, and an --address that this host can "
        "reach. Allow more with --start-timeout."
    )


def _tried(errors: dict[str, str]) -> str:
    return listed([f"{target} ({error})" for target, error in errors.items()])
