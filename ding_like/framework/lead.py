"""The lead walks the plan, one walk an iteration, and ends the run."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ding_like.framework.context import Context, Field, clock_of, renewed
from ding_like.framework.exchange import Delivery, Exchange
from ding_like.framework.interrupts import Interrupted, Interrupts
from ding_like.framework.parallel.router import Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.scope import Measurements, Scope
from ding_like.framework.section import SectionWorker
from ding_like.framework.tags import Step, hooks
from ding_like.framework.views import lead_view
from ding_like.framework.walk import call
from ding_like.run.record import Record


class Lead:
    def __init__(
        self,
        plan: Plan,
        ctx: Context,
        declared: Mapping[str, Field],
        scope: Scope,
        record: Record,
        router: Router | None,
        interrupts: Interrupts,
    ) -> None:
        scope.log, scope.lead = self._log, self
        self._scope = scope
        self.plan, self.ctx, self.record = plan, ctx, record
        self.summary: dict[str, Any] = {}
        self._declared = declared
        self._interrupts = interrupts
        self._failure: BaseException | None = None
        self._on_reply = hooks(plan.lead_steps, "_on_reply")
        self._view = lead_view(ctx, late) if (late := plan.late_fields()) else None
        self._workers = {
            section.role: SectionWorker(plan, section, plan.lead_node, ctx)
            for section in plan.sections
            if plan.lead_node in section.nodes
        }
        self._exchanges = {
            section.role: Exchange(plan, section, self._workers.get(section.role), router, interrupts, self._deliver)
            for section in plan.sections
        }

    def set_up(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self._scope.lifetimes)
        for stage in self.plan.stages:
            if isinstance(stage, Step):
                self._scope.lifetimes.set_up([stage], self.ctx)
            elif stage.role in self._workers:
                self._workers[stage.role].set_up(cleanup)

    def run(self, max_step: float, renew_first: bool) -> None:
        """Walk until the end, and leave `summary` whatever the end is."""
        status, facts = "failed", {}
        try:
            self.record.open(hooks(self.plan.lead_steps, "_on_row"))
            try:
                for walks in itertools.takewhile(lambda done: done < max_step, itertools.count()):
                    self._interrupts.check()
                    if walks or renew_first:
                        self.ctx = renewed(self.ctx, self._declared)
                    self._walk(self._visit, lambda step, ctx: step.due is None or call(step, step.due, ctx))
                    if self._scope.finish:
                        break
                self._interrupts.check()
                self._walk(self._conclude, _due_at_end)
            except Interrupted as interrupt:
                facts = self._end() if interrupt.orderly else {}
                status = "interrupted"
                raise
            facts = self._end()
            status = "finished"
        finally:
            self.summary = self.record.close(status, clock_of(self.ctx), facts)

    def settle(self) -> None:
        """Take every reply that nothing reads, as a save must."""
        for exchange in self._exchanges.values():
            self._fatal(exchange.settle, self.ctx)

    def _log(self, values: Measurements) -> None:
        self.record.add(clock_of(self.ctx), [values])

    def _walk(self, visit: Callable[[Section, list[int]], None], is_due: Callable[[Step, Any], Any]) -> None:
        ctx = self.ctx if self._view is None else self._view(vars(self.ctx))
        self._scope.ctx = ctx
        with self._scope.walk as walk:
            for stage in self.plan.stages:
                if isinstance(stage, Section):
                    self._fatal(visit, stage, [index for index, step in enumerate(stage.steps) if is_due(step, ctx)])
                elif is_due(stage, ctx):
                    walk.start(stage, ctx)
        if self._failure is not None:
            raise self._failure

    def _visit(self, section: Section, due: list[int]) -> None:
        if due:
            self._exchanges[section.role].visit(self.ctx, due)

    def _conclude(self, section: Section, due: list[int]) -> None:
        self._exchanges[section.role].conclude(self.ctx, due)

    def _fatal(self, fn: Callable[..., None], *args: Any) -> None:
        # A yielding middleware sees a section's failure but cannot undo it: on another node it has ended that node.
        try:
            fn(*args)
        except BaseException as error:
            self._failure = error
            raise

    def _deliver(self, delivery: Delivery) -> None:
        if delivery.finish:
            self._scope.finish = True
        if delivery.logged:
            self.record.add(delivery.clock, delivery.logged)
        for hook in self._on_reply:
            hook(delivery.sent, delivery.written)

    def _end(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for step in self.plan.lead_steps:
            if hook := step.hook("_on_end"):
                facts |= call(step, hook, self.ctx)
        return facts


def _due_at_end(step: Step, ctx: Any) -> bool:
    hook = step.hook("due_at_end")
    return bool(hook and call(step, hook, ctx))
