"""One recorded call: its replay, and the Python values under which that gives the eager result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves
from xxhash import xxh32_hexdigest

from ding_like.capture import cuda_graph
from ding_like.capture.library import Library
from ding_like.capture.python_watch import watching
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace, address
from ding_like.data.lazy_batch import Index, Table
from ding_like.system.threads import torch_threads
from ding_like.values.tree import Tree, map_leaves


class Recording:
    def __init__(
        self,
        fn: Callable[[Tree], Any],
        batch: Tree,
        library: Callable[[], Library | None],
        can_undo: bool,
        threads: Callable[[], int] = lambda: 1,
    ) -> None:
        """Calls `fn` once, eagerly. It returns a tensor or a tree of them. `threads` are for torch, in a replay."""
        self._threads = threads
        self.inputs = Table(map_leaves(lambda leaf: leaf.detach().clone(), batch))
        device, self._check_token = self.inputs.columns[0].device, object()
        with ExitStack() as stack:
            stream = None if device.type == "cpu" else stack.enter_context(cuda_graph.side_stream(device))
            stack.enter_context(_without_validation())
            stack.enter_context(torch_threads(1))
            with Trace(device, can_undo and stream is None) as trace:
                inputs = self._aliases()
                with watching(fn) as before:
                    result = fn(inputs)
                self.output = self._first_result = map_leaves(trace.own, result)
                """The tensors that each replay fills."""
        self._trace: Trace | None = trace
        self._state = before.again()
        old, new = before.description, self._state.description
        if before.obstacle:
            trace.refuse(before.obstacle)
        trace.refuse_other_memory({*map(address, self.inputs.columns), *old.memory})
        self.obstacle = trace.obstacle
        """Why no replay can stand for the call."""
        changed = old.first_difference(new) or old.first_moved(new)
        self.effect = changed and f"it changes {changed}"
        """What the call did to Python's values, which a replay would not do."""
        self.tape: Tape | None = None
        self._used = list(range(len(self.inputs.columns)))
        if stream is None and not self.obstacle:
            self.tape = Tape(trace, tree_leaves(self.output), library())
            self._replay = self._replay_with_threads if self.tape.leaves_much_to_torch else self.tape.replay
            self._used = [place for place in self._used if address(self.inputs.columns[place]) in self.tape.reads]
        elif stream is not None and not (self.obstacle or self.effect):
            trace.operations.clear()  # they keep every activation alive
            try:
                with _without_validation():
                    self._replay, self.output = cuda_graph.capture(lambda: fn(self._aliases()), stream)
            except RuntimeError as error:
                self.obstacle = f"CUDA refused: {str(error).strip().splitlines()[0]}"

    def _replay_with_threads(self) -> None:
        assert self.tape is not None
        with torch_threads(self._threads()):
            self.tape.replay()

    def _aliases(self) -> Tree:
        """The function may change their shapes or flags in place."""
        return map_leaves(Tensor.detach, self.inputs.tree)

    @property
    def values(self) -> dict[str, str]:
        """The Python values, by their paths, in a form that another process can compare with its own."""
        return {_digest(path): _digest(it.text) for path, it in self._state.description.marks.items() if it.is_data}

    def differs_from(self, values: dict[str, str]) -> str | None:
        for path, mark in self._state.description.marks.items():
            if values.get(_digest(path)) not in (None, _digest(mark.text)):
                return mark.label
        return None

    def first_result(self) -> Any:
        """A copy of the recorded call's result. After this, that call can no longer be undone."""
        self._trace = None
        return map_leaves(Tensor.clone, self._first_result)

    def undo(self) -> None:
        assert self._trace is not None
        self._trace.undo()

    def redo_as_replay(self) -> None:
        if self.tape:
            self.undo()
            self._replay()

    def replay(self, table: Table, index: Index | None) -> Any:
        """Returns `output`."""
        table.copy_into(self.inputs, self._used, index)
        self._replay()
        return self.output

    def find_change(self, check_token: object = None) -> str | None:
        """The name of a value that has changed since the recording. A tensor that replaces a like one is followed."""
        is_checked, self._check_token = check_token is self._check_token and check_token is not None, check_token
        if is_checked or self._state.is_untouched():
            return None
        old, new = self._state.description, (state := self._state.again()).description
        if changed := old.first_difference(new):
            return changed
        if moved := old.first_moved(new):
            if self.tape is None:
                return moved
            self.tape.move({then: now for then, (_, now) in zip(old.memory, new.memory.values(), strict=True)})
        self._state = state
        return None


@contextmanager
def _without_validation() -> Iterator[None]:
    """By default a distribution reads its arguments to check them, which no replay could do."""
    validates, Distribution._validate_args = Distribution._validate_args, False
    try:
        yield
    finally:
        Distribution._validate_args = validates


def _digest(text: str) -> str:
    return xxh32_hexdigest(text.encode(errors="replace"))
