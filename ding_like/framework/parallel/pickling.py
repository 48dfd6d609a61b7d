"""cloudpickle, for what is code or a user's own object: `main`, its results and events."""

import io
from collections.abc import Callable
from pickle import PickleBuffer
from types import CodeType
from typing import Any

import cloudpickle

from ding_like.errors import PayloadError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is not CodeType:
            return super().reducer_override(obj)
        # cloudpickle drops the file's name, and a node's traceback would show no source.
        return _in_file, (*self.dispatch_table[CodeType](obj), obj.co_filename)


def _in_file(make: Callable[..., CodeType], args: tuple[Any, ...], filename: str) -> CodeType:
    return make(*args).replace(co_filename=filename)


def dumps(value: object, what: str, on_buffer: Callable[[PickleBuffer], None] | None = None) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5, buffer_callback=on_buffer).dump(value)
    except Exception as error:
        raise PayloadError(f"{what} cannot be sent to another process: {error}") from error
    return stream.getvalue()
