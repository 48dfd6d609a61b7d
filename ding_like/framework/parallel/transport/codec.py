"""Encodes a value as bytes, and decodes it. The format is a JSON header, then each array's raw memory."""

import json
import math
import re
import struct
from typing import Any

import numpy as np

from ding_like.errors import PayloadError
from ding_like.framework.parallel.transport.sockets import check_size
from ding_like.values.packing import aligned, pack, unpack

_LENGTH = struct.Struct("<Q")
_DTYPE = re.compile(r"[<>|][biufc]\d\d?")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoded:
    """A value that is ready to be written in place, so that each array is copied once."""

    def __init__(self, value: Any) -> None:
        skeleton, self._arrays = pack(value)
        header = _to_json([skeleton, [(array.dtype.str, array.shape) for array in self._arrays]]).encode()
        self._head = _LENGTH.pack(len(header)) + header
        self._offsets = []
        self.size = len(self._head)
        for array in self._arrays:
            self._offsets.append(aligned(self.size))
            self.size = self._offsets[-1] + array.nbytes
        check_size(self.size, "it")

    def write_into(self, buffer: memoryview) -> None:
        buffer[: len(self._head)] = self._head
        for offset, array in zip(self._offsets, self._arrays, strict=True):
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array


def decode(buffer: memoryview) -> Any:
    """Return the value, with its arrays as views of `buffer`. Malformed bytes only ever raise PayloadError."""
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        skeleton, layouts = json.loads(str(buffer[_LENGTH.size : end], "ascii"))
        arrays = []
        for code, shape in layouts:
            if not _DTYPE.fullmatch(code) or not all(type(side) is int and side >= 0 for side in shape):
                raise ValueError(f"no array has the type {code!r} and the shape {shape}")
            dtype, start, count = np.dtype(code), aligned(end), math.prod(shape)
            end = start + count * dtype.itemsize
            arrays.append(np.frombuffer(buffer[start:end], dtype, count).reshape(shape))
        if end != len(buffer):
            raise ValueError(f"it describes {end} bytes and has {len(buffer)}")
    except (struct.error, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise PayloadError(f"a message is malformed: {error}") from None
    return unpack(skeleton, arrays)
