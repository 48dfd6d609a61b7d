"""The checkpoint format: one safetensors file, with the structure around its arrays as JSON in the metadata."""

import json
import logging
import os
import zlib
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ding_like.errors import UsageError
from ding_like.run.files import write_atomically
from ding_like.run.folder import RunFolder
from ding_like.run.handle import readable
from ding_like.values.packing import Arrays, pack, unpack

logger = logging.getLogger("ding_like")

FORMAT_VERSION = 4
_VERSION_KEY = "ding_like_format"


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Replace the file at `path` in one step. `state` may hold what a field may."""
    skeleton, arrays = pack(state)
    # safetensors stores an array's memory as it lies, whatever its strides.
    arrays, structure = [np.asarray(array, order="C") for array in arrays], json.dumps(skeleton)
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), "structure": structure, "crc32": _checksum(structure, arrays)}
    write_atomically(path, safetensors.numpy.save({str(index): array for index, array in enumerate(arrays)}, metadata))


def read_whole(path: str | os.PathLike[str]) -> dict[str, Any]:
    return read_parts(path, None)


def read_policy(run_dir: str | os.PathLike[str], which: str) -> tuple[dict[str, Any], str]:
    """The content of the run's `best` or `latest` checkpoint, and which of them it is."""
    if (which := str(which).lower()) not in ("best", "latest"):
        raise UsageError(f"`which` is 'best' or 'latest', not {which!r}")
    folder = RunFolder.find(Path(run_dir))
    if not folder.checkpoint(which).exists():
        if not folder.checkpoint("latest").exists():
            raise UsageError(f"{folder.path} has no {which} checkpoint yet")
        logger.warning("The run has no evaluation, and so no best checkpoint. This is its latest.")
        which = "latest"
    saved = read_whole(folder.checkpoint(which))
    if "model" not in saved and "policies" not in saved:
        raise UsageError(f"{folder.checkpoint(which)} holds no policy")
    return saved, which


def read_parts(path: str | os.PathLike[str], keys: Container[str] | None) -> dict[str, Any]:
    """Read the given keys, or all if `keys` is None. Skipping the other keys' tensors avoids importing torch."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if _VERSION_KEY not in metadata:
                raise ValueError("it is no ding_like checkpoint")
            if int(metadata[_VERSION_KEY]) > FORMAT_VERSION:
                raise ValueError(f"it has format {metadata[_VERSION_KEY]}, which needs a newer ding_like")
            arrays = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
        if metadata.get("crc32") != _checksum(metadata.get("structure", ""), arrays):
            raise ValueError("it is damaged: its content does not match its checksum")
        skeleton = json.loads(metadata["structure"])
        if keys is not None:
            wanted = {key: item for key, item in zip(*skeleton[1:], strict=True) if key in keys}
            skeleton = ["dict", list(wanted), list(wanted.values())]
        state: dict[str, Any] = unpack(skeleton, arrays)
    except safetensors.SafetensorError as error:
        raise UsageError(
            f"cannot read the checkpoint {readable(path)}: it is cut short or damaged ({error})"
        ) from error
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(readable(f"cannot read the checkpoint {path}: {error}")) from error
    return state


def _checksum(structure: str, arrays: Arrays) -> str:
    crc = zlib.crc32(structure.encode())
    for array in arrays:
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
