"""Calls middleware: down the list, then back up through those that yielded."""

import contextvars
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import CoroutineType, GeneratorType
from typing import Any, NamedTuple

from ding_like.errors import PipelineError, RunError
from ding_like.framework.field_guards import UndeclaredField
from ding_like.framework.tags import Step, held_by
from ding_like.system.activity import board

_NO_LOCK = nullcontext()
_ORIGIN = "Raised in the middleware "

_Paused = tuple[Step, Generator[Any, None, Any]]


class Threads(NamedTuple):
    """The thread pool and callbacks that a `CallChain` needs to run middleware concurrently."""

    pool: Executor
    abandonable: Callable[[], AbstractContextManager[None]]
    ending_waits: Callable[[], AbstractContextManager[None]]
    keep_own_events: Callable[[bool], None]


class CallChain:
    """One pass over middleware. Leaving the `with` block resumes those that yielded, last first."""

    def __init__(self, threads: Threads | None = None) -> None:
        self._threads = threads
        self._paused: list[_Paused] = []
        self._running: list[Future[_Paused | None]] = []

    @property
    def has_yielded(self) -> bool:
        """Whether a middleware waits at its `yield`."""
        return bool(self._paused)

    def run(self, step: Step, ctx: Any) -> Callable[[], None]:
        """Run a middleware up to its `yield`, and return a function that runs the remainder early."""
        if paused := _begin(step, ctx):
            self._paused.append(paused)
        return partial(self._resume_early, paused)

    def start(self, step: Step, ctx: Any) -> None:
        """Run a middleware up to its `yield`, on a pool thread if the chain has a pool."""
        if self._threads is not None:
            if not self._running:
                self._threads.keep_own_events(True)
            self._running.append(self._threads.pool.submit(contextvars.copy_context().run, _begin, step, ctx))
        elif paused := _begin(step, ctx):
            self._paused.append(paused)

    def sync(self) -> None:
        """Wait for the middleware that `start` began. An exception in any of them ends the others' `wait_for`."""
        running, self._running = self._running, []
        if not running or self._threads is None:
            return
        try:
            with self._threads.abandonable():
                for future in wait(running, return_when=FIRST_EXCEPTION).done:
                    future.result()
        except BaseException:
            with self._threads.ending_waits():
                wait([future for future in running if not future.cancel()])
            raise
        finally:
            self._threads.keep_own_events(False)
            done = [future for future in running if future.done() and not future.cancelled()]
            self._paused += filter(None, [future.result() for future in done if future.exception() is None])

    def unwind(self, error: BaseException | None = None) -> None:
        """Resume every middleware that yielded, throwing in `error` if given. Raise any error that stays unhandled."""
        if self._running:
            try:
                self.sync()
            except BaseException as raised:
                error = error or raised
        while self._paused:
            try:
                _resume(self._paused.pop(), error)
                error = None
            except BaseException as raised:
                error = raised
        if error is not None:
            raise error

    def __enter__(self) -> "CallChain":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.unwind(error)
        return True

    def _resume_early(self, paused: _Paused | None) -> None:
        if paused in self._paused:
            self._paused.remove(paused)
            _resume(paused, None)


def _begin(step: Step, ctx: Any) -> _Paused | None:
    if step.lock is None:
        return call(step, _run_to_yield, step, ctx)  # type: ignore[no-any-return]
    with step.lock:
        return call(step, _run_to_yield, step, ctx)  # type: ignore[no-any-return]


def _run_to_yield(step: Step, ctx: Any) -> _Paused | None:
    if (result := step.run(ctx)) is None:
        return None
    if type(result) is CoroutineType:
        result.close()
        raise PipelineError(f"{step.name} returned a coroutine, and nothing would await it. Use plain `def`.")
    return (step, result) if type(result) is GeneratorType and _advance(result, None) else None


def _resume(paused: _Paused, error: BaseException | None) -> None:
    step, generator = paused
    with _NO_LOCK if step.lock is None else step.lock:
        if call(step, _advance, generator, error):
            generator.close()
            raise PipelineError(f"{step.name} yields twice, but a middleware resumes only once an iteration")


def _advance(generator: Generator[Any, None, Any], error: BaseException | None) -> bool:
    """Whether the generator stopped at a `yield`."""
    try:
        generator.send(None) if error is None else generator.throw(error)
    except StopIteration:
        return False
    return True


def call(step: Step, fn: Callable[..., Any], *args: Any) -> Any:
    """Call a middleware or one of its hooks, and put its name on what it raises."""
    outer = board.run(step.label)
    try:
        return fn(*args)
    except UndeclaredField as error:
        error.step = error.step or step
        raise
    except SystemExit as error:
        raise RunError(f"{step.name} called sys.exit({error.code!r}). To end a run, set task.finish = True.") from error
    except Exception as error:
        if not any(note.startswith(_ORIGIN) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_ORIGIN}{step.name} ({step.role or 'untagged'}).")
        raise
    finally:
        board.run(outer)


class Lifetimes(ExitStack):
    """Sets each middleware up once, and on leaving closes them, last first."""

    def __init__(self) -> None:
        super().__init__()
        self._ready: dict[int, object] = {}

    def set_up(self, steps: Iterable[Step], ctx: Any) -> None:
        for step in steps:
            setup, close = step.hook("setup"), step.hook("close")
            if (setup or close) and id(step.fn) not in self._ready:
                self._ready[id(step.fn)] = step.fn
                self.callback(self._ready.pop, id(step.fn), None)
                if setup:
                    call(step, setup, ctx)
                if close:
                    self.callback(_close, step, close)
                if list(map(id, held_by(step.fn))) != list(map(id, step.holds)):
                    raise PipelineError(
                        f"{step.name} changes `holds` in its setup(), too late to be saved. Use __init__."
                    )


def _close(step: Step, close: Callable[[], None]) -> None:
    board.close(True)
    try:
        call(step, close)
    finally:
        board.close(False)
