"""Where the lead stands in a run, and what a resume makes of an iteration that an interrupt has cut short.

A resume completes an iteration that was interrupted in a section. If a checkpoint cannot hold that iteration, and its
clock has not moved yet, a resume repeats it instead. Any other interrupted iteration counts as done.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ding_like.framework.context import Context, counters_of
from ding_like.framework.plan import Plan, Section
from ding_like.framework.runtime.exchange import Exchange
from ding_like.framework.runtime.saved_fields import is_savable
from ding_like.framework.tags import Step

Clock = dict[str, Any]


class Beginning(NamedTuple):
    """What it takes to repeat an iteration."""

    ctx: Context
    states: dict[str, Any]
    """Of the middleware before the first section."""
    rows: int


class Position:
    def __init__(self, plan: Plan, exchanges: Collection[Exchange], first_step: int) -> None:
        """`first_step` is `ctx.total_step` in the first iteration of this call of `task.run()`."""
        self._plan, self._exchanges, self._first_step = plan, exchanges, first_step
        self.iterations = 0
        self.cut_at: Clock | None = None
        """The clock at the beginning of an iteration that is still to be completed."""
        self.to_repeat: Beginning | None = None
        self.is_settling = False
        self.asked_at: dict[Step, Clock] = {}
        """When each middleware with `due` was last asked."""

    @property
    def next_step(self) -> int:
        return self._first_step + self.iterations

    @property
    def unfinished(self) -> Exchange | None:
        return next((exchange for exchange in self._exchanges if exchange.unfinished), None)

    def stages_left(self) -> list[Step | Section]:
        """Those after the section that was interrupted."""
        stages, unfinished = self._plan.stages, self.unfinished
        return stages[stages.index(unfinished.section) + 1 :] if unfinished else []

    def clock_seen_by(self, step: Step) -> Clock:
        """The clock when the middleware last had its turn, if it has moved since."""
        return self.asked_at.get(step) or (self.cut_at if self.cut_at and step in _steps_in(self.stages_left()) else {})

    def fields_still_needed(self, ctx: Context) -> set[str]:
        """The fields of this iteration that the interrupted section, or a middleware after it, may read."""
        steps = _steps_in([self.unfinished.section, *self.stages_left()] if self.unfinished else [])
        names = {name for name in vars(ctx) if name[0] != "_"} - ctx._kept
        return {name for name in names if any(step.role is None or name in step.reads for step in steps)}

    def note_interrupt(self, ctx: Context, beginning: Beginning | None, has_yielded: bool) -> None:
        unfinished, began_at = self.unfinished, counters_of(beginning.ctx) if beginning else self.cut_at
        is_first = unfinished is None or (unfinished.section is self._plan.sections[0] and unfinished.section.awaited)
        can_repeat = beginning is not None and is_first and counters_of(ctx) == began_at
        # A checkpoint can hold neither a middleware that waits at its `yield` nor every kind of field.
        can_hold = not has_yielded and all(is_savable(getattr(ctx, name)) for name in self.fields_still_needed(ctx))
        if unfinished is not None and (can_hold or not can_repeat):
            self.cut_at = began_at
        elif can_repeat:
            self.to_repeat = beginning
            if unfinished is not None:
                unfinished.undo_visit()
        else:
            self.iterations, self.cut_at = self.iterations + 1, None

    def state_dict(self) -> dict[str, Any]:
        asked = [[self._plan.steps.index(step), step.name, clock] for step, clock in self.asked_at.items()]
        counts = {"iterations": self.iterations, "first_step": self._first_step}
        return {**counts, "cut_at": self.cut_at, "settling": self.is_settling, "asked_at": asked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the exchanges first. One whose middleware have changed has no iteration to complete."""
        self.iterations, self._first_step, self.is_settling = (
            state["iterations"],
            state["first_step"],
            state["settling"],
        )
        self.cut_at, steps = state["cut_at"] if self.unfinished else None, self._plan.steps
        self.asked_at = {
            steps[place]: clock
            for place, name, clock in state["asked_at"]
            if place < len(steps) and steps[place].name == name
        }


def _steps_in(stages: Iterable[Step | Section]) -> list[Step]:
    return [step for stage in stages for step in (stage.steps if isinstance(stage, Section) else [stage])]
