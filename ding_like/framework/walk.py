"""Calls middleware: down the list, then back up through those that yielded."""

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from types import GeneratorType
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.tags import Step
from ding_like.framework.views import UndeclaredField

_ORIGIN = "Raised in the middleware "


class Walk:
    """One pass over middleware. Leaving the `with` block resumes those that yielded, last first."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Step, Generator[Any, None, Any]]] = []

    def run(self, step: Step, ctx: Any) -> None:
        result = call(step, step.fn, ctx)
        if type(result) is GeneratorType and call(step, _advance, result, None):
            self._waiting.append((step, result))

    def __enter__(self) -> "Walk":
        return self

    def __exit__(self, kind: object, original: BaseException | None, traceback: object) -> bool:
        error = original
        for step, generator in reversed(self._waiting):
            try:
                if call(step, _advance, generator, error):
                    generator.close()
                    raise PipelineError(f"{step.name} yields twice, but a middleware resumes only once an iteration")
                error = None
            except BaseException as raised:
                error = raised
        if error is not None and error is not original:
            raise error
        return error is None


def _advance(generator: Generator[Any, None, Any], error: BaseException | None) -> bool:
    """Whether the generator stopped at a `yield`."""
    try:
        generator.send(None) if error is None else generator.throw(error)
    except StopIteration:
        return False
    return True


def call(step: Step, fn: Callable[..., Any], *args: Any) -> Any:
    """Call a middleware or one of its hooks, and put its name on what it raises."""
    try:
        return fn(*args)
    except UndeclaredField as error:
        error.step = error.step or step
        raise
    except Exception as error:
        if not any(note.startswith(_ORIGIN) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_ORIGIN}{step.name} ({step.role or 'untagged'}).")
        raise


def set_up(steps: Iterable[Step], ctx: Any, cleanup: ExitStack) -> None:
    for step in steps:
        if setup := step.hook("setup"):
            call(step, setup, ctx)
        if close := step.hook("close"):
            cleanup.callback(call, step, close)
