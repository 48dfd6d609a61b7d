"""A value as bytes: a JSON header, then each array's raw memory."""

import json
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.packing import pack, unpack

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Buffer = NDArray[np.uint8]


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

    def write_into(self, buffer: Buffer) -> None:
        buffer.data[: len(self._head)] = self._head
        for offset, array in zip(self._offsets, self._arrays, strict=True):
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array


def decode(buffer: Buffer) -> Any:
    """The value, with its arrays as views of `buffer`."""
    end = _LENGTH.size + _LENGTH.unpack_from(buffer.data)[0]
    skeleton, layouts = json.loads(buffer[_LENGTH.size : end].tobytes())
    arrays = []
    for code, shape in layouts:
        dtype = np.dtype(code)
        start = aligned(end)
        end = start + math.prod(shape) * dtype.itemsize
        arrays.append(buffer[start:end].view(dtype).reshape(shape))
    return unpack(skeleton, arrays)


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
