"""The lead's side of `--auto-recover`: it takes in the node that the launcher starts in place of a lost one."""

from collections.abc import Callable, Iterable
from typing import Any

from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.runtime.exchange import TICKETS, Exchange
from ding_like.framework.runtime.plan_check import PlanCheck


class Replacements:
    def __init__(self, router: Router, plan_check: PlanCheck, on_change: Callable[[], Any]) -> None:
        self._router, self._plan_check, self._on_change = router, plan_check, on_change

    def admit_waiting(self, exchanges: Iterable[Exchange]) -> None:
        for node in self._router.asking_to_join:
            self.admit(node, exchanges)

    def admit(self, node: int, exchanges: Iterable[Exchange]) -> None:
        """Wait for the replacement node, and send it its state and its open tickets."""
        hello = self._router.admit(node)
        self._plan_check.add(node, hello)
        # The replacement skips all tickets before this welcome. The pid keeps a later replacement from accepting it.
        self._router.send(node, TICKETS, {"welcome": hello["pid"]})
        for exchange in exchanges:
            exchange.reissue(node)
        self._on_change()
