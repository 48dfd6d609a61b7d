"""Implements `--auto-recover`. Without role tags a node reruns `main` itself. With them the launcher counts losses."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ding_like.errors import DingLikeError, UsageError
from ding_like.framework.parallel.events.emitter import router_events
from ding_like.framework.parallel.launch.exit_reports import explain
from ding_like.framework.parallel.transport.router import current_router
from ding_like.run.options import current_options

logger = logging.getLogger("ding_like")

_MAX_PAUSE_S = 5.0
DEFAULT_LOSSES = 10
"""Without a limit, a fault that comes back after every resume would keep a tagged run going for ever."""


class Losses:
    def __init__(self, retries: float) -> None:
        self.of_node: Counter[int] = Counter()
        self._spent = 0
        self._limit = DEFAULT_LOSSES if retries == math.inf else retries

    def count(self, node: int, error: DingLikeError, remedy: str, is_sequel: bool = False) -> None:
        """Count a lost node, or raise `error` if no retry is left. With `is_sequel` it is part of the previous loss."""
        if self._spent >= self._limit and not is_sequel:
            raise type(error)(f"{error}\nThe run has recovered {self._spent} time(s), all that --max-retries allows.")
        self._spent += not is_sequel
        self.of_node[node] += 1
        logger.warning("%s\n%s (retry %d of %d).", error, remedy, self._spent, self._limit)


def run_with_retries(main: Callable[[], Any]) -> Any:
    options = current_options()
    for attempt in itertools.count():
        try:
            return main()
        except Exception as error:
            router = current_router()
            if (
                attempt >= options.retries
                or options.tagged
                or isinstance(error, UsageError)
                or (router and router.failure)
            ):
                raise
            logger.warning("main runs again, for retry %d, after %s", attempt + 1, explain(error))
        options.restarts, options.calls = options.restarts + 1, 0
        router_events().off("*")
        # A back-off, so that a main which always fails does not spin and flood the log.
        time.sleep(min(0.01 * 2 ** min(attempt, 10), _MAX_PAUSE_S))
    raise AssertionError
