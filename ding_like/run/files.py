"""Writes whose failure names the file, and that a crash cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from ding_like.errors import WriteError
from ding_like.run.handle import readable


class Owner(Protocol):
    """A run folder that this process has locked."""

    def replace_if_lost(self) -> bool: ...
    def note_file(self, path: Path, appended: BinaryIO | None = None) -> None: ...


owners: dict[Path, Owner] = {}
"""By the root that their files are written under."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {readable(path)}: {error.strerror or readable(error)}") from error


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """After a crash at any moment, `path` holds its old content or the new. If `durable`, after a power cut too."""
    owner = owner_of(path) if durable else None
    try:
        _write_and_rename(path, content, durable)
    except WriteError as error:
        if not (owner and (owner.replace_if_lost() or isinstance(error.__cause__, FileNotFoundError))):
            raise
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        _write_and_rename(path, content, durable)
    if owner:
        owner.note_file(path)


def open_appending(path: Path) -> BinaryIO:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        file = path.open("ab")
    if owner := owner_of(path):
        owner.note_file(path, file)
    return file


def owner_of(path: Path) -> Owner | None:
    return next(filter(None, map(owners.get, path.parents)), None)


def _write_and_rename(path: Path, content: bytes, durable: bool) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def sync_folder(path: Path) -> None:
    """Flush the folder's renames to disk. Call this before removing files that only the replaced versions needed."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
