"""The arrays through which a step's data passes, with a row for each env."""

import logging
import math
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ding_like.envs.actions import action_layout
from ding_like.envs.spaces import Spaces
from ding_like.values.packing import aligned

logger = logging.getLogger("ding_like")

_COPIED_BYTES = 256
SHARED_FOLDER = Path("/dev/shm")


class Buffers:
    """`now` and `next` have an array for each leaf of the observation, and then one for the mask if there is one.

    `next` is what the last step led to, and `now` what to act on. They differ where an episode has ended.
    """

    def __init__(self, spaces: Spaces, count: int, memory: Any = None, rows: slice = slice(None)) -> None:
        """Lay out arrays for `count` envs over `memory`, and expose only `rows`."""
        if memory is None:
            memory = np.zeros(size_of(spaces, count), np.uint8)
        arrays: list[NDArray[Any]] = []
        offset = 0
        for shape, dtype in _layout(spaces):
            arrays.append(np.ndarray((count, *shape), dtype, memory, offset)[rows])
            offset += _bytes(count, shape, dtype)
        self.action, self.reward, self.terminated, self.truncated, self.valid, self.info, *seen = arrays
        self.now, self.next = seen[: len(seen) // 2], seen[len(seen) // 2 :]


def fingerprint(leaves: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """For each `[N, ...]` array, one whose rows tell its rows apart: a copy of small rows, and else their hashes."""
    return [
        leaf.copy() if leaf.strides[0] <= _COPIED_BYTES else np.array(list(map(xxh3_64_intdigest, leaf)), np.uint64)
        for leaf in leaves
    ]


def size_of(spaces: Spaces, count: int) -> int:
    return sum(_bytes(count, shape, dtype) for shape, dtype in _layout(spaces))


def shared_file(size: int) -> IO[bytes]:
    """Return a temporary file to memory-map. It has no name, so no crash can leave it behind."""
    if SHARED_FOLDER.is_dir():
        try:
            return _reserved(size, SHARED_FOLDER)
        except OSError as error:
            _warn_once(SHARED_FOLDER, error.strerror)
    return _reserved(size, None)


@cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning(
        "%s cannot hold the envs' arrays (%s), so a temporary file does, which may be slower. "
        "In Docker, raise --shm-size.",
        folder,
        reason,
    )


def _reserved(size: int, folder: Path | None) -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # else a full file system shows only later, as a bus error
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        raise
    return file


def _layout(spaces: Spaces) -> list[tuple[tuple[int, ...], Any]]:
    seen: list[Any] = [(leaf.space.shape, leaf.dtype) for leaf in spaces.leaves]
    if spaces.mask:
        seen.append(((sum(spaces.choices),), bool))
    info = (len(spaces.step_info),), np.float32
    return [action_layout(spaces.action), ((), np.float32), *[((), bool)] * 3, info, *seen, *seen]


def _bytes(count: int, shape: tuple[int, ...], dtype: Any) -> int:
    return aligned(count * math.prod(shape) * np.dtype(dtype).itemsize)
