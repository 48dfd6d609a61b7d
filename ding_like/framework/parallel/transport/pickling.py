"""Serialises code and users' own objects with cloudpickle: `main`, its results and events."""

import io
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ding_like.errors import PayloadError
from ding_like.framework.parallel.transport.sockets import check_size
from ding_like.values import tensors
from ding_like.values.packing import MAX_DEPTH, aligned

_COUNT = struct.Struct("<I")
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Arguments(NamedTuple):
    """An event's arguments. A pickling error's key path starts with one of these field names."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            # cloudpickle drops the file's name, and a node's traceback would show no source.
            return _in_file, (*self.dispatch_table[CodeType](obj), obj.co_filename)
        if tensors.has_array_form(obj):
            # torch's own pickling copies the whole storage of a slice, and would start CUDA on the receiver.
            return _as_tensor, (np.asarray(obj.numpy(force=True), order="C"), obj.requires_grad)
        return super().reducer_override(obj)


def _in_file(make: Callable[..., CodeType], args: tuple[Any, ...], filename: str) -> CodeType:
    return make(*args).replace(co_filename=filename)


def _as_tensor(array: Any, requires_grad: bool) -> Any:
    return tensors.torch_module().from_numpy(array).requires_grad_(requires_grad)


def dumps(value: object, what: str, on_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    """Pickle `value`. If a part of it cannot be pickled, the error gives that part's key path."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5, buffer_callback=on_buffer).dump(value)
    except Exception as error:
        if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
            raise PayloadError(f"{what} cannot be sent: it is nested too deeply") from None
        path, culprit = _culprit(value)
        where = f"{path.removeprefix('.')} is" if path else "it is"
        raise PayloadError(f"{what} cannot be sent: {where} a {type(culprit).__name__} ({error})") from None
    return stream.getvalue()


def _culprit(value: object) -> tuple[str, object]:
    path, seen = "", {id(value)}
    for _ in range(MAX_DEPTH):
        found = next(((key, part) for key, part in _parts(value) if id(part) not in seen and _fails(part)), None)
        if found is None:
            break
        path, value = path + found[0], found[1]
        seen.add(id(value))
    return path, value


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", getattr(value, name)) for name in value._fields)
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", value[key]) for key in value)
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    else:
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())


def _fails(value: object) -> bool:
    try:
        _Pickler(io.BytesIO(), protocol=5, buffer_callback=lambda _: None).dump(value)
    except Exception:
        return True
    return False


class Pickled:
    """An event as a frame: the parts' sizes, then its name, its pickle and each array's raw memory."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], what: str) -> None:
        buffers: list[pickle.PickleBuffer] = []
        if not kwargs and _PLAIN.issuperset(map(type, args)):
            body = pickle.dumps((args, kwargs), 5)
        else:
            body = dumps(Arguments(args, kwargs), what, buffers.append)
        self._parts: list[Any] = [name.encode(), body, *(buffer.raw() for buffer in buffers)]
        self._head = struct.pack(f"<I{len(self._parts)}Q", len(self._parts), *map(len, self._parts))
        self.size = len(self._head)
        for part in self._parts:
            self.size = aligned(self.size) + len(part)
        check_size(self.size, what)

    def write_into(self, buffer: memoryview) -> None:
        end = len(self._head)
        buffer[:end] = self._head
        for part in self._parts:
            start = aligned(end)
            end = start + len(part)
            buffer[start:end] = part

    def copied(self) -> list[Any]:
        """Return the parts as `split` would on another node, with the buffers copied."""
        return [*self._parts[:2], *map(bytearray, self._parts[2:])]


def split(frame: memoryview) -> list[Any]:
    """Split a frame into the event's name, its pickle and its buffers."""
    (count,) = _COUNT.unpack_from(frame)
    parts, end = [], _COUNT.size + 8 * count
    for size in struct.unpack_from(f"<{count}Q", frame, _COUNT.size):
        start = aligned(end)
        end = start + size
        parts.append(frame[start:end])
    return parts
