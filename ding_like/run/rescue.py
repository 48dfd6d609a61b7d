"""Keeps a run folder's files open, so that they can be copied to a new folder if the old one is deleted."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_KEPT = ("*.yaml", "nodes.json", "metrics.jsonl", "ckpt/*.safetensors", "tensorboard/events.*")
"""Not a replay's parts, which may be thousands. The next save writes those again."""


class OpenFiles:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[Path, BinaryIO] = {}
        self._appended: dict[Path, BinaryIO] = {}

    def refresh(self) -> None:
        """Reopen the current files. A deleted file stays open, since the rest of the folder may be deleted next."""
        for path, file in list(self._files.items()):
            with suppress(OSError):
                if os.fstat(file.fileno()).st_nlink and not path.exists():  # it was renamed
                    self._files.pop(path).close()
        for pattern in _KEPT:
            with suppress(OSError):
                for path in self._root.glob(pattern):
                    before, self._files[path] = self._files.get(path), path.open("rb")
                    if before is not None:
                        before.close()

    def follow(self, path: Path, file: BinaryIO) -> None:
        """`file` is open for appending. After `copy_back` it appends to the copy."""
        self._appended[path] = file

    def copy_back(self) -> None:
        """Copy the open files into the new folder. Call this once the root leads there."""
        for path, old in self._files.items():
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as new:
                old.seek(0)
                shutil.copyfileobj(old, new)
                new.flush()
                if (writer := self._appended.get(path)) and not writer.closed:
                    os.dup2(new.fileno(), writer.fileno(), inheritable=False)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
