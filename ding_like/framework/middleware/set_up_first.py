"""A clear error for a middleware that is called without its `setup`."""

from typing import Any

from ding_like.errors import PipelineError


class SetUpFirst:
    """Stands in for an attribute until `setup` assigns it."""

    def __get__(self, middleware: object, kind: type) -> Any:
        if middleware is None:
            return self
        raise PipelineError(
            f"{kind.__name__} was called without its setup(). Pass it to task.use itself, not inside a function, "
            "so that the task sees its role and hooks."
        )
