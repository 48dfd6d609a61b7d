"""`--auto-recover`: run `main` again after an exception."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.parallel.events import router_events
from ding_like.framework.parallel.reports import explain
from ding_like.framework.parallel.router import current_router
from ding_like.run.options import current_options

logger = logging.getLogger("ding_like")

_MAX_PAUSE_S = 5.0


def run_with_retries(main: Callable[[], Any]) -> Any:
    options = current_options()
    for attempt in itertools.count():
        try:
            return main()
        except Exception as error:
            router = current_router()
            if attempt >= options.retries or isinstance(error, UsageError) or (router and router.failure):
                raise
            logger.warning("main runs again, for retry %d, after %s", attempt + 1, explain(error))
        options.restarts += 1
        router_events().off("*")
        # A back-off, so that a main which always fails does not spin and flood the log.
        time.sleep(min(0.01 * 2 ** min(attempt, 10), _MAX_PAUSE_S))
    raise AssertionError
