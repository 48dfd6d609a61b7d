"""The lead runs the plan once per iteration, and ends the run."""

import copy
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ding_like.errors import PayloadError, UsageError
from ding_like.framework.call_chain import call
from ding_like.framework.context import Context, Field, counters_of, renewed
from ding_like.framework.field_guards import lead_view
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.exchange import Delivery, Exchange
from ding_like.framework.runtime.guests import GuestAdmission
from ding_like.framework.runtime.position import Beginning, Position
from ding_like.framework.runtime.replacements import Replacements
from ding_like.framework.runtime.saved_fields import savable_fields
from ding_like.framework.runtime.section import SectionWorker
from ding_like.framework.scope import Measurements, Scope
from ding_like.framework.states import Stateful
from ding_like.framework.tags import Step, hooks
from ding_like.run.folder import RunFolder
from ding_like.run.options import current_options
from ding_like.run.record import Record
from ding_like.run.rows import Row
from ding_like.system.activity import board
from ding_like.system.interrupts import Interrupted, Interrupts
from ding_like.values.packing import clone, pack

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
        guests: GuestAdmission | None,
        call_number: int,
    ) -> None:
        """`call_number` counts the task's earlier calls of `run`."""
        scope.log, scope.lead = self._log, self
        self._scope = scope
        self.plan, self.ctx, self.record = plan, ctx, record
        self.summary: dict[str, Any] = {}
        self.earlier_config: Any = None
        """After a resume, the config that the checkpoint was made under."""
        self._declared = declared
        self._interrupts, self._replacements, self._guests = interrupts, replacements, guests
        self._stateful = Stateful(plan.lead_steps if plan.saves else ())
        early = itertools.takewhile(lambda stage: isinstance(stage, Step), plan.stages if plan.saves else ())
        self._early = Stateful(plan.lead_steps[: len(list(early))])
        """The stateful middleware before the first section, which have already run if that section is interrupted."""
        self.call_number = call_number
        self._renews = call_number > 0
        """False while `ctx` is that of the next iteration, and not of the last."""
        self._is_over = self._is_concluded = self._is_resumed = self._had_yielded = False
        self.is_past = False
        """True in a resumed script's calls of `task.run()` that had ended before the checkpoint."""
        self._asks_to_prune, self._is_pruned = current_options().asks_to_prune, False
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
        self._position = Position(plan, self._exchanges.values(), ctx.total_step + self._renews)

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

    def open_tickets(self, middleware: object) -> list[dict[str, Any]]:
        """The fields of the tickets on which this middleware is due, and whose replies have not been taken."""
        return [it for exchange in self._exchanges.values() for it in exchange.open_tickets(middleware, self.ctx)]

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds of the task. It may share memory with the middleware."""
        states = {role: list(exchange.states.values()) for role, exchange in self._exchanges.items()}
        position = self._position
        ctx, early, rows = position.to_repeat or (self.ctx, {}, self.record.rows)
        return {
            **position.state_dict(),
            "call": self.call_number,
            "finish": self._scope.finish,
            "concluded": self._is_concluded,
            "pipeline": [step.name for step in self.plan.steps],
            "context": savable_fields(ctx, ctx._kept, self._unsaved),
            "cut_fields": savable_fields(ctx, position.fields_still_needed(ctx), self._unsaved),
            "middleware": {self.plan.lead_role: [self._stateful.dump() | early], **states},
            "sections": {role: exchange.progress() for role, exchange in self._exchanges.items()},
            "record": self.record.state_dict(),
            "rows": rows,
        }

    def resume(self) -> None:
        """Restore the checkpointed result of `state`. Call this after `set_up`."""
        saver = next(step for step in self.plan.lead_steps if step.hook("restore_run"))
        if (saved := call(saver, saver.fn.restore_run, self.ctx)) is not None:  # type: ignore[attr-defined]
            self._restore(saved)
        if self.is_past:
            return
        self.record.mark_resume(counters_of(self.ctx))
        finish = self._scope.finish
        for step in self.plan.steps:
            if hook := step.hook("on_run_resume"):
                ctx = copy.copy(self.ctx) if (clock := self._position.clock_seen_by(step)) else self.ctx
                vars(ctx).update(clock)
                hook(ctx)
        self._is_over = self._scope.finish
        if self._position.cut_at:  # the hooks' verdict is for after this iteration
            self._scope.finish = finish

    def run(self, max_step: float) -> None:
        """Iterate until the run ends, and set `summary` however it ends."""
        status, facts = "failed", {}
        try:
            self.record.open([*hooks(self.plan.lead_steps, "on_metrics_row"), self._prune_if_asked])
            board.start_timing()
            try:
                if self._is_resumed:
                    self._catch_up()
                elif self.call_number:  # the first save must have what the sections keep from the last call
                    for exchange in self._exchanges.values():
                        self._fatal(exchange.fetch_states, self.ctx)
                while self._position.iterations < max_step and not self._is_over:
                    self._iterate()
                self._interrupts.check()
                self._run_chain(self.plan.stages, self._conclude, _due_at_end)
            except Interrupted as interrupt:
                facts = self._end() if interrupt.orderly else {}
                status = "interrupted"
                raise
            self._is_concluded = True
            facts = self._end()
            status = "pruned" if self._is_pruned else "finished"
        finally:
            self.summary = self.record.close(status, counters_of(self.ctx), facts)

    def dismiss_guests(self) -> None:
        if self._guests is not None:
            self._guests.dismiss(self._exchanges[Role.COLLECTOR])

    def settle(self) -> None:
        """Take every reply that nothing reads, as a save must."""
        self._position.is_settling = True
        for exchange in self._exchanges.values():
            self._fatal(exchange.settle, self.ctx)
        self._position.is_settling = False

    def _restore(self, saved: dict[str, Any]) -> None:
        self._is_resumed, self.is_past = True, "summary" in saved or saved["call"] > self.call_number
        vars(self.ctx).update(saved["context"])
        self.ctx.keep(*saved["context"])
        self.record.load_state_dict(saved["record"], saved["rows"])
        # A finished run trains on when it is resumed, unless a middleware says otherwise.
        self._scope.finish = saved["finish"] and (self.is_past or not saved["concluded"])
        if self.is_past:
            self.summary = self.record.summary("finished", counters_of(self.ctx), saved.get("summary", {}))
        else:
            self._restore_middleware(saved)
        (position := self._position).load_state_dict(saved)
        self._renews = position.next_step > 0 and not position.cut_at
        vars(self.ctx).update(saved["cut_fields"], total_step=position.next_step - self._renews)

    def _restore_middleware(self, saved: dict[str, Any]) -> None:
        if gone := ", ".join(sorted(set(saved["pipeline"]) - {step.name for step in self.plan.steps})):
            if current_options().stock:
                raise UsageError(f"the run has a pipeline of its own, with {gone}. Resume it with its --main.")
            logger.warning("The run goes on without %s, which its pipeline had.", gone)
        self.earlier_config, role = saved.get("config"), self.plan.lead_role
        self._stateful.load(self._stateful.deal(saved["middleware"].get(role, []), 1, role)[0])
        for role, exchange in self._exchanges.items():
            exchange.restore(saved["middleware"].get(role, []), saved["sections"].get(role))

    def _catch_up(self) -> None:
        """After a resume, send the open tickets again, and complete what an interrupt cut short."""
        position = self._position
        if self._is_over and position.cut_at == counters_of(self.ctx) and position.unfinished:
            position.unfinished.undo_visit()  # nothing had come of that iteration, and the run is over
            position.cut_at = None
        for exchange in self._exchanges.values():
            self._fatal(exchange.send_open)
        if position.is_settling:
            self.settle()
            self._is_over |= self._scope.finish
        if unfinished := position.unfinished:
            rest = position.stages_left()
            self._fatal(unfinished.finish_visit, self.ctx)
            self._complete(rest, None)
        self._scope.finish |= self._is_over

    def _iterate(self) -> None:
        self._interrupts.check()
        if self._replacements is not None:
            self._replacements.admit_waiting(self._exchanges.values())
        if self._guests is not None:
            self._fatal(self._guests.admit_waiting, self._exchanges[Role.COLLECTOR])
        last = self.ctx if self._renews else copy.copy(self.ctx)
        if self._renews:
            self.ctx = renewed(self.ctx, self._declared)
        early = clone(self._early.dump()) if self._early.steps else {}
        self._complete(self.plan.stages, Beginning(last, early, self.record.rows))

    def _complete(self, stages: Sequence[Step | Section], beginning: Beginning | None) -> None:
        position = self._position
        try:
            self._run_chain(stages, self._visit, self._is_due)
        except Interrupted:
            position.note_interrupt(self.ctx, beginning, self._had_yielded)
            raise
        position.iterations, position.cut_at, self._renews = position.iterations + 1, None, True
        if self._asks_to_prune:  # or it would hear of an evaluation only when the next one is due
            self.settle()
        for step, hook in self._on_iteration_end:
            call(step, hook, self.ctx)
        self._is_over |= self._scope.finish or self._is_pruned

    def _is_due(self, step: Step, ctx: Any) -> Any:
        if step.due is None:
            return True
        self._position.asked_at[step] = counters_of(self.ctx)
        return call(step, step.due, ctx)

    def _admit(self, node: int) -> None:
        if self._guests is not None and node not in self.plan.nodes:
            self._guests.go_on_without(node, self._exchanges[Role.COLLECTOR])
            return
        assert self._replacements is not None
        with self._interrupts.abandonable():
            self._replacements.admit(node, self._exchanges.values())

    def _prune_if_asked(self, row: Row) -> None:
        if self._asks_to_prune and self._asks_to_prune(row):
            self._is_pruned = True

    def _log(self, values: Measurements) -> None:
        self.record.add(counters_of(self.ctx), [values])

    def _run_chain(
        self,
        stages: Sequence[Step | Section],
        visit: Callable[[Section, list[int]], None],
        is_due: Callable[[Step, Any], Any],
    ) -> None:
        ctx = self.ctx if self._view is None else self._view(vars(self.ctx))
        self._scope.ctx = ctx
        with self._scope.chain as chain:
            for stage in stages:
                if isinstance(stage, Section):
                    self._fatal(visit, stage, [index for index, step in enumerate(stage.steps) if is_due(step, ctx)])
                elif is_due(stage, ctx):
                    chain.start(stage, ctx)
        if self._failure is not None:
            raise self._failure

    def _visit(self, section: Section, due: list[int]) -> None:
        if due:
            self._exchanges[section.role].visit(self.ctx, due)

    def _conclude(self, section: Section, due: list[int]) -> None:
        self._exchanges[section.role].conclude(self.ctx, due)

    def _fatal(self, fn: Callable[..., None], *args: Any) -> None:
        # A yielding middleware sees a section's failure but cannot suppress it, since a remote node would have died of
        # it.
        try:
            fn(*args)
        except BaseException as error:
            self._failure, self._had_yielded = error, self._scope.chain.has_yielded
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


def _due_at_end(step: Step, ctx: Any) -> bool:
    hook = step.hook("due_at_end")
    return bool(hook and call(step, hook, ctx))
