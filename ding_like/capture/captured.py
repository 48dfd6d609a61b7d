"""Records a function once for each batch layout and replays it, or runs it eagerly if it cannot be recorded."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ding_like.capture import cuda_graph, library, python_state
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace, address
from ding_like.data.lazy_batch import Batch, Rows, Table, as_tree
from ding_like.values.tree import Tree, leaves, map_leaves

logger = logging.getLogger("ding_like")

MAX_LAYOUTS = 4


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: Table
    used: list[int]
    """The indices of the input columns that the replay reads."""
    result: Tensor


class Plan(NamedTuple):
    is_wanted: bool
    owners: Sequence[object] = ()
    """The objects in whose attributes a user's code may keep state."""


class Captured:
    def __init__(
        self, fn: Callable[[Tree], Tensor], what: str | None, choose: Callable[[], Plan], is_main: bool = False
    ) -> None:
        """`what` names the function in warnings, and None silences them.

        Only the function with `is_main` warns of what affects all functions, such as missing kernels.
        """
        self.replays, self._is_main = 0, is_main
        self._fn, self._what, self._choose = fn, what, choose
        (self._is_wanted, self._owners), self._is_refused = choose(), False
        self._hooks_made = RemovableHandle.next_id
        self._recordings: dict[Any, _Recording] = {}
        self._seen: Counter[str] = Counter()
        self._recorded: list[str] = []
        """The layouts that have been recorded, also before a resume."""
        self._patience = 1
        """How often a layout runs eagerly before it is recorded. A layout that never recurs is not worth recording."""
        self._attributes: dict[str, Any] = {}

    def __call__(self, batch: Batch) -> Tensor:
        if self._is_refused or not self._is_wanted:
            return self._fn(as_tree(batch))
        table, index = batch if isinstance(batch, Rows) else (Table(batch), None)
        layout = table.layout, table.counts if index is None else len(index)
        if recording := self._recordings.get(layout):
            table.copy_into(recording.inputs, recording.used, index)
            recording.replay()
            self.replays += 1
            return recording.result.clone()
        was_recorded = (name := repr(layout)) in self._recorded
        self._seen[name] += not was_recorded
        if not was_recorded and (self._seen[name] <= self._patience or len(self._recorded) == MAX_LAYOUTS):
            if len(self._seen) > 64:
                self._seen = Counter(dict(self._seen.most_common(32)))
            return self._fn(as_tree(batch))
        self._recorded += [name] * (not was_recorded)
        return self._record(layout, map_leaves(lambda leaf: leaf.detach().clone(), as_tree(batch)), was_recorded)

    def state_dict(self) -> dict[str, Any]:
        """The kernels round otherwise than torch does, so a resume must know which calls are replays."""
        return {"seen": dict(self._seen), "recorded": list(self._recorded), "patience": self._patience}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.forget()
        self._seen, self._recorded, self._patience = Counter(state["seen"]), list(state["recorded"]), state["patience"]

    def check(self) -> None:
        """Drop the recordings if Python state that they depend on has changed. Call this after other code has run."""
        if self._hooks_made != RemovableHandle.next_id:  # somewhere a hook was added, perhaps to a stock model
            self._hooks_made = RemovableHandle.next_id
            self._is_wanted, self._owners = self._choose()
        if self._owners and self._recordings and python_state.attributes(self._owners) != self._attributes:
            self.forget()

    def forget(self) -> None:
        """Drop the recordings, and wait longer before recording again, since what changed may keep changing."""
        if self._recorded:
            self._patience *= 4
        self._recorded = []
        self._recordings.clear()
        self._seen.clear()
        self._is_wanted, self._owners = self._choose()

    def _record(self, layout: Any, inputs: Tree, as_replay: bool) -> Tensor:
        """Record one call. With `as_replay` its effects are then undone, and those of a replay take their place."""
        device = next(leaves(inputs))[1].device
        if device.type == "cpu":
            trace, result = self._trace(inputs, device, as_replay)
            if not trace.obstacle:
                tape, table = Tape(trace, [result], self._library), Table(inputs)
                used = [place for place, leaf in enumerate(table.columns) if address(leaf) in tape.reads]
                self._recordings[layout] = _Recording(tape.replay, table, used, result.detach())
                if as_replay:
                    trace.undo()
                    tape.replay()
        else:
            with cuda_graph.side_stream(device) as stream:
                trace, result = self._trace(inputs, device)
            trace.operations.clear()  # the operations keep every activation alive
            if not trace.obstacle:
                try:
                    replay, filled = cuda_graph.capture(lambda: self._fn(inputs), stream)
                    table = Table(inputs)
                    self._recordings[layout] = _Recording(replay, table, list(range(len(table.columns))), filled)
                except RuntimeError as error:
                    trace.refuse(f"CUDA refused: {str(error).strip().splitlines()[0]}")
        if trace.obstacle:
            if self._what:
                logger.warning("%s cannot be captured, because %s. It runs eagerly.", self._what, trace.obstacle)
            self._is_refused = True
            self._recordings.clear()
        return result.clone()

    @cached_property
    def _library(self) -> library.Library | None:
        try:
            return library.load()
        except library.Unavailable as reason:
            if self._is_main:
                logger.warning("%s is slower without its kernels: %s. Reinstall with gcc or clang.", self._what, reason)
            return None

    def _trace(self, inputs: Tree, device: torch.device, can_undo: bool = False) -> tuple[Trace, Tensor]:
        before = python_state.attributes(self._owners) | python_state.global_generators()
        with Trace(device, can_undo) as trace:
            result = self._fn(inputs)
        self._attributes = python_state.attributes(self._owners)
        if changed := python_state.first_change(before, self._attributes | python_state.global_generators()):
            trace.refuse(f"it changes {changed}")
        return trace, result
