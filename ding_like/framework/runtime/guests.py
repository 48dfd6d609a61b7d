"""The lead's side of `--elastic`: at an iteration's edge it takes in guests, and deals the collectors' work again."""

import logging
from collections.abc import Callable
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.runtime.exchange import TICKETS, Exchange
from ding_like.framework.runtime.plan_check import PlanCheck
from ding_like.system.clock import Deadline

logger = logging.getLogger("ding_like")

_GATHERING_S = 5.0
"""Each deal rebuilds the envs, so a guest waits this long for the other nodes of its launcher."""


class GuestAdmission:
    def __init__(self, router: Router, plan_check: PlanCheck, on_change: Callable[[], Any]) -> None:
        self._router, self._plan_check, self._on_change = router, plan_check, on_change
        self._gathering: Deadline | None = None

    def admit_waiting(self, exchange: Exchange) -> None:
        if not (exchange.has_replied and (asking := self._router.guests_asking)):
            return
        self._gathering = self._gathering or Deadline(_GATHERING_S)
        if len(asking) < max(hello["party_size"] for hello in asking.values()) and not self._gathering.passed:
            return
        self._gathering = None
        if admitted := [node for node, hello in sorted(asking.items()) if self._admit(node, hello, exchange)]:
            self._deal(exchange, [*exchange.nodes, *admitted])

    def go_on_without(self, node: int, exchange: Exchange) -> None:
        self._deal(exchange, [other for other in exchange.nodes if other != node])

    def dismiss(self, exchange: Exchange) -> None:
        """End the guests' present call of `task.run()`."""
        for node in filter(self._router.is_guest, exchange.nodes):
            self._router.send(node, TICKETS, None)
        for node in self._router.guests_asking:
            self._router.answer_guest(node, TICKETS, None)

    def _admit(self, node: int, hello: dict[str, Any], exchange: Exchange) -> bool:
        answer: Any = None  # its script has yet to reach the run's present call of `task.run()`
        if hello["call"] >= self._plan_check.call_number:
            try:
                exchange.dealt_states(len(exchange.nodes) + 1)
                self._plan_check.add_guest(node, hello)
                answer = {"welcome": hello["pid"]}
            except UsageError as error:
                answer = {"refused": str(error)}
        self._router.answer_guest(node, TICKETS, answer)
        return answer is not None and "welcome" in answer

    def _deal(self, exchange: Exchange, nodes: list[int]) -> None:
        peers = self._router.peers
        nodes = [node for node in nodes if node in peers or not self._router.is_guest(node)]
        self._plan_check.keep_guests(nodes)
        self._on_change()
        logger.info("The run goes on with %d collector%s.", len(nodes), "s" * (len(nodes) > 1))
        exchange.deal_again(nodes)
