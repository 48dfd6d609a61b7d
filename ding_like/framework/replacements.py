"""The lead's side of `--auto-recover`: it takes in the node that the launcher starts in place of a lost one."""

from collections.abc import Callable, Iterable
from typing import Any

from ding_like.framework.agreement import Agreement
from ding_like.framework.exchange import TICKETS, Exchange
from ding_like.framework.parallel.router import Router


class Replacements:
    def __init__(self, router: Router, agreement: Agreement, on_change: Callable[[], Any]) -> None:
        self._router, self._agreement, self._on_change = router, agreement, on_change

    def admit_waiting(self, exchanges: Iterable[Exchange]) -> None:
        for node in self._router.knocking:
            self.admit(node, exchanges)

    def admit(self, node: int, exchanges: Iterable[Exchange]) -> None:
        """Wait for it, and give it its state and its open tickets."""
        hello = self._router.admit(node)
        self._agreement.add(node, hello)
        # It skips what was sent to it before this, and the pid keeps a further replacement from taking it for its own.
        self._router.send(node, TICKETS, {"welcome": hello["pid"]})
        for exchange in exchanges:
            exchange.reissue(node)
        self._on_change()
