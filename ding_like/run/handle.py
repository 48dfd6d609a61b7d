"""An open folder. Writes through it reach that folder under any later name, and never one that has taken its name."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

_DESCRIPTORS = Path("/proc/self/fd")
_CAN_HOLD = hasattr(os, "O_PATH") and _DESCRIPTORS.is_dir()


class FolderRef(str):
    """A folder's last known path, with what another process needs to find it even if it has been renamed since."""

    inode: int | None = None
    held_at: str | None = None
    """The descriptor of a process that has it open, as a path."""


class FolderHandle:
    """Holds a folder open. Without Linux's /proc it only holds the path."""

    def __init__(self, where: str | Path) -> None:
        self._path = self.root = Path(where).expanduser().absolute()
        """`root` is the path to write under."""
        self._descriptor = _open(self._path, where) if _CAN_HOLD else None
        if self._descriptor is not None:
            self.root = _DESCRIPTORS / str(self._descriptor)
        self._real = Path(os.path.realpath(self.root))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def path(self) -> Path:
        """Its present name. If it has been deleted, the last place where it was."""
        if self._descriptor is not None and not self._is_at(self._path):
            if self._is_at(found := self.root.readlink()):
                self._real = found
            self._path = self._real
        return self._path

    @property
    def ref(self) -> FolderRef:
        ref = FolderRef(self.path)
        if self._descriptor is not None:
            ref.inode, ref.held_at = os.fstat(self._descriptor).st_ino, f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return ref

    def switch_to(self, path: Path) -> None:
        """Point the handle at another folder.

        `root` is unchanged, so existing paths under it lead to the new folder.
        """
        with FolderHandle(path) as other:
            if self._descriptor is not None and other._descriptor is not None:
                os.dup2(other._descriptor, self._descriptor, inheritable=False)
            self._path, self._real = other._path, other._real

    def close(self) -> None:
        self.root = self.path
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return path.samefile(self.root)
        return False


def _open(path: Path, where: str | Path) -> int:
    if not isinstance(where, FolderRef) or where.inode is None:
        return os.open(path, os.O_PATH | os.O_DIRECTORY)

    def attempt(place: str | Path) -> int | None:
        with suppress(OSError):
            descriptor = os.open(place, os.O_PATH | os.O_DIRECTORY)
            if os.fstat(descriptor).st_ino == where.inode:
                return descriptor
            os.close(descriptor)
        return None

    for place in filter(None, [where.held_at, path]):
        if (descriptor := attempt(place)) is not None:
            return descriptor
    for place in path.parent.iterdir():  # it was renamed while nobody had it open
        if (descriptor := attempt(place)) is not None:
            return descriptor
    raise FileNotFoundError(2, "it has been moved or deleted", str(path))


def readable(text: object) -> str:
    """For a message: a path, or a text that holds paths, with each handle's root replaced by the folder's name."""
    return re.sub(rf"{re.escape(str(_DESCRIPTORS))}/\d+", lambda root: os.path.realpath(root[0]), str(text))
