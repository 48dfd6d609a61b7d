"""The lead runs the plan once per iteration, and ends the run."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ding_like.errors import PayloadError, UsageError
from ding_like.framework.call_chain import call
from ding_like.framework.context import Context, Field, clock_of, renewed
from ding_like.framework.field_guards import lead_view
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.exchange import Delivery, Exchange
from ding_like.framework.runtime.guests import Guests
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


class _Beginning(NamedTuple):
    """What it takes to undo an iteration that was interrupted in its first section."""

    ctx: Context
    states: dict[str, Any]
    rows: int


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
        guests: Guests | None,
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
        self._undone: _Beginning | None = None
        self._cut: dict[str, Any] | None = None
        """The clock at which an iteration began that was interrupted in a section, and which a resume completes."""
        self.call_number, self._renews = call_number, call_number > 0
        self._iterations, self._first_step = 0, ctx.total_step + self._renews
        self._over = self._is_settling = self._is_concluded = self._had_yielded = False
        self.is_past = False
        """True in a resumed script's calls of `task.run()` that had ended before the checkpoint."""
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

    def open_tickets(self, middleware: object) -> list[dict[str, Any]]:
        """The fields of the tickets on which this middleware is due, and whose replies have not been taken."""
        return [it for exchange in self._exchanges.values() for it in exchange.open_tickets(middleware, self.ctx)]

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds of the task. It may share memory with the middleware."""
        states = {role: list(exchange.states.values()) for role, exchange in self._exchanges.items()}
        ctx, early, rows = self._undone or (self.ctx, {}, self.record.rows)
        return {
            "call": self.call_number,
            "iterations": self._iterations,
            "first_step": self._first_step,
            "finish": self._scope.finish,
            "concluded": self._is_concluded,
            "settling": self._is_settling,
            "pipeline": [step.name for step in self.plan.steps],
            "context": self._savable(ctx, ctx._kept),
            "cut": self._cut and {"clock": self._cut, "fields": self._savable(ctx, self._still_needed())},
            "middleware": {self.plan.lead_role: [self._stateful.dump() | early], **states},
            "sections": {role: exchange.progress() for role, exchange in self._exchanges.items()},
            "record": self.record.state_dict(),
            "rows": rows,
        }

    def resume(self) -> None:
        """Restore the checkpointed result of `state`. Call this after `set_up`."""
        saver = next(step for step in self.plan.lead_steps if step.hook("restore_run"))
        saved = call(saver, saver.fn.restore_run, self.ctx)  # type: ignore[attr-defined]
        if saved is None:
            self.record.rows = 0
        else:
            self._restore(saved)
        if self.is_past:
            return
        self.record.mark_resume(clock_of(self.ctx))
        now, still_to_run = clock_of(self.ctx), _steps_in(self._stages_after_cut())
        for step in self.plan.steps:
            if hook := step.hook("on_run_resume"):  # each sees the clock as it was when the step last ran
                vars(self.ctx).update(self._cut if self._cut and step in still_to_run else now)
                hook(self.ctx)
        vars(self.ctx).update(now)
        self._over = self._scope.finish
        if self._cut:  # the hooks' verdict is for after this iteration
            self._scope.finish = saved["finish"]

    def run(self, max_step: float) -> None:
        """Iterate until the run ends, and set `summary` however it ends."""
        status, facts = "failed", {}
        try:
            self.record.open(hooks(self.plan.lead_steps, "on_metrics_row"))
            board.start_timing(current_options().profile)
            try:
                self._catch_up()
                while self._iterations < max_step and not self._over:
                    self._iterate()
                self._interrupts.check()
                self._run_chain(self.plan.stages, self._conclude, _due_at_end)
            except Interrupted as interrupt:
                facts = self._end() if interrupt.orderly else {}
                status = "interrupted"
                raise
            self._is_concluded = True
            facts = self._end()
            status = "finished"
        finally:
            self.summary = self.record.close(status, clock_of(self.ctx), facts)

    def dismiss_guests(self) -> None:
        if self._guests is not None:
            self._guests.dismiss(self._exchanges[Role.COLLECTOR])

    def settle(self) -> None:
        """Take every reply that nothing reads, as a save must."""
        self._is_settling = True
        for exchange in self._exchanges.values():
            self._fatal(exchange.settle, self.ctx)
        self._is_settling = False

    def _restore(self, saved: dict[str, Any]) -> None:
        self._iterations, self._first_step, self._cut = saved["iterations"], saved["first_step"], saved["cut"]
        next_step = self._first_step + self._iterations
        self._renews = next_step > 0 and not self._cut
        vars(self.ctx).update(saved["context"], total_step=next_step - self._renews)
        self.ctx.keep(*saved["context"])
        self.record.load_state_dict(saved["record"])
        self.is_past = "summary" in saved or saved["call"] > self.call_number
        # A finished run trains on when it is resumed, unless a middleware says otherwise.
        self._scope.finish = saved["finish"] and (self.is_past or not saved["concluded"])
        if self.is_past:
            self.summary = self.record.summary("finished", clock_of(self.ctx), saved.get("summary", {}))
            return
        if gone := ", ".join(sorted(set(saved["pipeline"]) - {step.name for step in self.plan.steps})):
            if current_options().stock:
                raise UsageError(f"the run has a pipeline of its own, with {gone}. Resume it with its --main.")
            logger.warning("The run goes on without %s, which its pipeline had.", gone)
        self.earlier_config, self.record.rows, self._is_settling = saved.get("config"), saved["rows"], saved["settling"]
        role = self.plan.lead_role
        self._stateful.load(self._stateful.deal(saved["middleware"].get(role, []), 1, role)[0])
        for role, exchange in self._exchanges.items():
            exchange.restore(saved["middleware"].get(role, []), saved["sections"].get(role))
        if cut := saved["cut"]:
            vars(self.ctx).update(cut["fields"])
            self._cut = cut["clock"] if self._unfinished() else None

    def _catch_up(self) -> None:
        """After a resume, send the open tickets again, and complete what an interrupt cut short."""
        if self._over and self._cut == clock_of(self.ctx) and (unfinished := self._unfinished()):
            unfinished.undo_visit()  # nothing had come of that iteration, and the run is over
            self._cut = None
        for exchange in self._exchanges.values():
            self._fatal(exchange.send_open)
        if self._is_settling:
            self.settle()
            self._over |= self._scope.finish
        if self._cut and (unfinished := self._unfinished()):
            rest = self._stages_after_cut()
            self._fatal(unfinished.finish_visit, self.ctx)
            self._complete(rest, None)
        self._scope.finish |= self._over

    def _iterate(self) -> None:
        self._interrupts.check()
        if self._replacements is not None:
            self._replacements.admit_waiting(self._exchanges.values())
        if self._guests is not None:
            self._fatal(self._guests.admit_waiting, self._exchanges[Role.COLLECTOR])
        last = self.ctx if self._renews else copy.copy(self.ctx)
        if self._renews:
            self.ctx = renewed(self.ctx, self._declared)
        self._complete(
            self.plan.stages, (last, clone(self._early.dump()) if self._early.steps else {}, self.record.rows)
        )

    def _complete(self, stages: Sequence[Step | Section], beginning: tuple[Any, ...] | None) -> None:
        try:
            self._run_chain(stages, self._visit, _due)
        except Interrupted:
            self._note_interrupt(None if beginning is None else _Beginning(*beginning))
            raise
        self._iterations, self._renews, self._cut = self._iterations + 1, True, None
        for step, hook in self._on_iteration_end:
            call(step, hook, self.ctx)
        self._over |= self._scope.finish

    def _note_interrupt(self, beginning: _Beginning | None) -> None:
        """Decide what a resume does with this iteration: complete it, repeat it, or take it as done."""
        unfinished, began_at = self._unfinished(), clock_of(beginning.ctx) if beginning else self._cut
        is_first = unfinished is None or (unfinished.section is self.plan.sections[0] and unfinished.section.awaited)
        can_undo = beginning is not None and is_first and clock_of(self.ctx) == began_at
        # A checkpoint can hold neither a middleware that waits at its `yield` nor every kind of field.
        is_whole = not self._had_yielded and all(_is_savable(getattr(self.ctx, it)) for it in self._still_needed())
        if unfinished is not None and (is_whole or not can_undo):
            self._cut = began_at
        elif can_undo:
            self._undone = beginning
            if unfinished is not None:
                unfinished.undo_visit()
        else:
            self._iterations, self._cut = self._iterations + 1, None

    def _unfinished(self) -> Exchange | None:
        return next((exchange for exchange in self._exchanges.values() if exchange.unfinished), None)

    def _stages_after_cut(self) -> list[Step | Section]:
        unfinished = self._unfinished()
        return self.plan.stages[self.plan.stages.index(unfinished.section) + 1 :] if unfinished else []

    def _still_needed(self) -> set[str]:
        """The fields of this iteration that the interrupted section, or a middleware after it, may read."""
        unfinished = self._unfinished()
        steps = _steps_in([unfinished.section, *self._stages_after_cut()] if unfinished else [])
        names = {name for name in vars(self.ctx) if name[0] != "_"} - self.ctx._kept
        return {name for name in names if any(step.role is None or name in step.reads for step in steps)}

    def _admit(self, node: int) -> None:
        if self._guests is not None and node not in self.plan.nodes:
            self._guests.go_on_without(node, self._exchanges[Role.COLLECTOR])
            return
        assert self._replacements is not None
        with self._interrupts.abandonable():
            self._replacements.admit(node, self._exchanges.values())

    def _savable(self, ctx: Context, names: Iterable[str]) -> dict[str, Any]:
        fields = {name: vars(ctx)[name] for name in sorted((vars(ctx).keys() & names) - {"total_step"})}
        if type(fields.get("weights")) is Snapshot:  # the saver restores that with the model
            del fields["weights"]
        for name, value in list(fields.items()):
            try:
                pack(value)
            except PayloadError as error:
                del fields[name]
                if name not in self._unsaved:
                    self._unsaved.add(name)
                    logger.warning("Checkpoints leave out ctx.%s, so a resume starts it afresh: %s", name, error)
        return fields

    def _log(self, values: Measurements) -> None:
        self.record.add(clock_of(self.ctx), [values])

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


def _steps_in(stages: Iterable[Step | Section]) -> list[Step]:
    return [step for stage in stages for step in (stage.steps if isinstance(stage, Section) else [stage])]


def _is_savable(value: Any) -> bool:
    try:
        pack(value)
    except PayloadError:
        return False
    return True


def _due(step: Step, ctx: Any) -> Any:
    return step.due is None or call(step, step.due, ctx)


def _due_at_end(step: Step, ctx: Any) -> bool:
    hook = step.hook("due_at_end")
    return bool(hook and call(step, hook, ctx))
