"""The lead runs the plan once per iteration, and ends the run."""

import copy
import itertools
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ding_like.errors import PayloadError, UsageError
from ding_like.framework.call_chain import call
from ding_like.framework.context import Context, Field, clock_of, renewed
from ding_like.framework.field_guards import lead_view
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.exchange import Delivery, Exchange
from ding_like.framework.runtime.replacements import Replacements
from ding_like.framework.runtime.section import SectionWorker
from ding_like.framework.scope import Measurements, Scope
from ding_like.framework.states import Stateful
from ding_like.framework.tags import Step, hooks
from ding_like.run.folder import RunFolder
from ding_like.run.options import current_options
from ding_like.run.record import Record
from ding_like.system.activity import board
from ding_like.system.interrupts import Interrupted, Interrupts
from ding_like.values.packing import Snapshot, clone, pack

logger = logging.getLogger("ding_like")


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
        replacements: Replacements | None,
    ) -> None:
        scope.log, scope.lead = self._log, self
        self._scope = scope
        self.plan, self.ctx, self.record = plan, ctx, record
        self.summary: dict[str, Any] = {}
        self.earlier_config: Any = None
        """After a resume, the config that the checkpoint was made under."""
        self._declared = declared
        self._interrupts, self._replacements = interrupts, replacements
        self._stateful = Stateful(plan.lead_steps if plan.saves else ())
        early = itertools.takewhile(lambda stage: isinstance(stage, Step), plan.stages if plan.saves else ())
        self._early = Stateful(plan.lead_steps[: len(list(early))])
        """The stateful middleware before the first section, which have already run if that section is interrupted."""
        self._undone: tuple[Context, dict[str, Any]] | None = None
        self._postponed: Interrupted | None = None
        self._iterations, self._over, self._is_first_call = 0, False, True
        self._unsaved: set[str] = set()
        self._failure: BaseException | None = None
        self._on_reply = hooks(plan.lead_steps, "on_section_reply")
        self._on_iteration_end = [(step, hook) for step in plan.lead_steps if (hook := step.hook("on_iteration_end"))]
        self._view = lead_view(ctx, late) if (late := plan.late_fields()) else None
        self._workers = {
            section.role: SectionWorker(plan, section, plan.lead_node, ctx)
            for section in plan.sections
            if plan.lead_node in section.nodes
        }
        self._exchanges = {
            section.role: Exchange(
                plan, section, self._workers.get(section.role), router, interrupts, self._deliver, self._admit
            )
            for section in plan.sections
        }

    def set_up(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self._scope.lifetimes)
        for stage in self.plan.stages:
            if isinstance(stage, Step):
                self._scope.lifetimes.set_up([stage], self.ctx)
            elif stage.role in self._workers:
                self._workers[stage.role].set_up(cleanup)
        try:  # now, and not hours later at the first save
            pack(self._stateful.dump())
        except PayloadError as error:
            raise PayloadError(f"a middleware's state_dict() cannot be saved: {error}") from None

    @property
    def folder(self) -> RunFolder:
        if self.record.folder is None:
            raise UsageError("this run has no folder, since it has no config. Call compile_config, or give --run-dir.")
        return self.record.folder

    def held(self, kind: type[Any]) -> list[Any]:
        """The objects of this class that the pipeline's middleware hold, each once."""
        return list({id(it): it for step in self.plan.steps for it in step.holds if isinstance(it, kind)}.values())

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds of the task. It may share memory with the middleware."""
        states = {role: list(exchange.states.values()) for role, exchange in self._exchanges.items()}
        ctx, early = self._undone or (self.ctx, {})
        kept = {name: value for name, value in vars(ctx).items() if name in ctx._kept}
        return {
            "iterations": self._iterations,
            "pipeline": [step.name for step in self.plan.steps],
            "first_call": self._is_first_call,
            "context": {name: kept[name] for name in sorted(kept) if self._can_save(name, kept[name])},
            "middleware": {self.plan.lead_role: [self._stateful.dump() | early], **states},
            "record": self.record.state_dict(),
        }

    def resume(self) -> None:
        """Restore the checkpointed result of `state`. Call this after `set_up`."""
        saver = next(step for step in self.plan.lead_steps if step.hook("restore_run"))
        if (saved := call(saver, saver.fn.restore_run, self.ctx)) is not None:  # type: ignore[attr-defined]
            if not saved["first_call"]:
                raise UsageError("the checkpoint is from a later call of task.run(), and only the first can resume")
            if gone := ", ".join(sorted(set(saved["pipeline"]) - {step.name for step in self.plan.steps})):
                if current_options().stock:
                    raise UsageError(f"the run has a pipeline of its own, with {gone}. Resume it with its --main.")
                logger.warning("The run goes on without %s, which its pipeline had.", gone)
            vars(self.ctx).update(saved["context"], total_step=saved["iterations"])
            self.ctx.keep(*saved["context"])
            self.earlier_config = saved.get("config")
            self._iterations, role = saved["iterations"], self.plan.lead_role
            self._stateful.load(self._stateful.deal(saved["middleware"].get(role, []), 1, role)[0])
            for role, exchange in self._exchanges.items():
                exchange.restore(saved["middleware"].get(role, []))
            self.record.load_state_dict(saved["record"])
        self.record.mark_resume(clock_of(self.ctx))
        for hook in hooks(self.plan.steps, "on_run_resume"):
            hook(self.ctx)
        self._over = self._scope.finish

    def run(self, max_step: float, renew: bool) -> None:
        """Iterate until the run ends, and set `summary` however it ends."""
        status, facts, self._is_first_call = "failed", {}, not renew
        try:
            self.record.open(hooks(self.plan.lead_steps, "on_metrics_row"))
            board.start_timing(current_options().profile)
            try:
                while self._iterations < max_step and not self._over:
                    self._iterate(renew)
                    renew, self._over = True, self._scope.finish
                self._interrupts.check()
                self._run_chain(self._conclude, _due_at_end)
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

    def _iterate(self, renew: bool) -> None:
        self._interrupts.check()
        if self._replacements is not None:
            self._replacements.admit_waiting(self._exchanges.values())
        last = self.ctx if renew else copy.copy(self.ctx)
        if renew:
            self.ctx = renewed(self.ctx, self._declared)
        early = clone(self._early.dump()) if self._early.steps else {}
        try:
            self._run_chain(self._visit, _due)
        except Interrupted:
            if clock_of(self.ctx) == clock_of(last):  # nothing was collected, so a resume repeats this iteration
                self._undone = last, early
            else:
                self._iterations += 1
            raise
        self._iterations += 1
        if self._postponed is not None:
            raise self._postponed
        for step, hook in self._on_iteration_end:
            call(step, hook, self.ctx)

    def _admit(self, node: int) -> None:
        assert self._replacements is not None
        self._replacements.admit(node, self._exchanges.values())

    def _can_save(self, name: str, value: Any) -> bool:
        if name == "total_step" or (name == "weights" and type(value) is Snapshot):  # a resume makes both anew
            return False
        try:
            pack(value)
        except PayloadError as error:
            if name not in self._unsaved:
                self._unsaved.add(name)
                logger.warning("Checkpoints leave out ctx.%s, so a resume starts it afresh: %s", name, error)
            return False
        return True

    def _log(self, values: Measurements) -> None:
        self.record.add(clock_of(self.ctx), [values])

    def _run_chain(self, visit: Callable[[Section, list[int]], None], is_due: Callable[[Step, Any], Any]) -> None:
        ctx = self.ctx if self._view is None else self._view(vars(self.ctx))
        self._scope.ctx = ctx
        with self._scope.chain as chain:
            for stage in self.plan.stages:
                if isinstance(stage, Section):
                    self._fatal(visit, stage, [index for index, step in enumerate(stage.steps) if is_due(step, ctx)])
                elif is_due(stage, ctx):
                    chain.start(stage, ctx)
        if self._failure is not None:
            raise self._failure

    def _visit(self, section: Section, due: list[int]) -> None:
        try:
            if due:
                self._exchanges[section.role].visit(self.ctx, due)
        except Interrupted as interrupt:
            if not (interrupt.orderly and all(step.due for step in section.steps)):
                raise
            self._postponed = interrupt  # the iteration can finish without this section, as when it is not due

    def _conclude(self, section: Section, due: list[int]) -> None:
        self._exchanges[section.role].conclude(self.ctx, due)

    def _fatal(self, fn: Callable[..., None], *args: Any) -> None:
        # A yielding middleware sees a section's failure but cannot suppress it, since a remote node would have died of
        # it.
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
            if hook := step.hook("on_run_end"):
                facts |= call(step, hook, self.ctx)
        return facts


def _due(step: Step, ctx: Any) -> Any:
    return step.due is None or call(step, step.due, ctx)


def _due_at_end(step: Step, ctx: Any) -> bool:
    hook = step.hook("due_at_end")
    return bool(hook and call(step, hook, ctx))
