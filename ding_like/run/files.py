"""Atomic file writes."""

import os
from pathlib import Path

from ding_like.errors import RunError


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any moment, `path` holds either its old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()
