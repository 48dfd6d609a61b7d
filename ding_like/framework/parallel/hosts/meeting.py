"""Helpers for `accept.py` and `join.py`, through which launchers that start in any order find one another.

The first launcher listens on its nodes' ports until launchers with all `--world-size` nodes have joined. Then it gives
the ports to its nodes, and keeps the connections. So `--attach-to` takes the same addresses with and without
`--world-size`.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ding_like.framework.parallel.launch.settings import Launch
from ding_like.run.options import STORED
from ding_like.system.clock import Deadline
from ding_like.system.threads import running_beside

logger = logging.getLogger("ding_like")

_NOTICE_S = 5.0


def flags_for_all(launch: Launch) -> list[str]:
    given = {"--resume": STORED in dict(launch.options.overrides), "--auto-recover": launch.auto_recover}
    given["--elastic"] = launch.elastic
    return [flag for flag, is_given in given.items() if is_given]


@contextmanager
def saying(what: Callable[[], str]) -> Iterator[None]:
    """Log what the block is waiting for if it takes long, so that a wrong address does not look like a hang."""

    def say(ended: threading.Event) -> None:
        if not Deadline(_NOTICE_S).wait(ended.wait):
            logger.warning("Still waiting for %s", what())

    with running_beside("notice", say):
        yield


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:16])) + ", ..." * (len(items) > 16)


def host_of(socket_name: tuple[Any, ...]) -> str:
    """The host of a socket's name, as an address spells it."""
    host = str(socket_name[0]).removeprefix("::ffff:")
    return f"[{host}]" if ":" in host else host
