"""Packs the user's `--package` for the hosts that join a run."""

import io
import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("ding_like")

MOST_FILES, MOST_BYTES = 10_000, 100 * 2**20
_MARKS_OF_OTHER_FOLDERS = ("metrics.jsonl", "pyvenv.cfg", "conda-meta")


def pack_package(package: Path) -> bytes:
    """A zip of the folder, without hidden files, runs and virtual environments."""
    if package.is_file():
        return package.read_bytes()
    if (files := _within_limits(_files_in(package, only_code=False))) is None:
        files = _within_limits(_files_in(package, only_code=True)) or []
        logger.warning(
            "%s holds more than %s files or %d MiB, so hosts that join get %s. --package names another folder.",
            *(package, f"{MOST_FILES:,}", MOST_BYTES // 2**20, "only its Python modules" if files else "none of it"),
        )
    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for file in files:
            with suppress(OSError):  # the run could not read it either
                archive.write(file, file.relative_to(package))
    return content.getvalue()


def unpack_package(content: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            path = Path(archive.extract(entry, folder))
            if entry.external_attr >> 16 & 0o100:  # a program that an env starts
                path.chmod(0o700)


def _files_in(package: Path, only_code: bool) -> Iterator[Path]:
    def is_wanted(folder: Path) -> bool:
        # A shipped clone of ding_like would lack the kernels, and hide the installed one.
        if folder.name[0] == "." or folder.name == "__pycache__" or folder in (package / "runs", package / "ding_like"):
            return False
        has = [name for name in (*_MARKS_OF_OTHER_FOLDERS, "__init__.py") if os.path.exists(folder / name)]  # noqa: PTH110
        return has == ["__init__.py"] or not (has or only_code)

    for top, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if is_wanted(Path(top, name))]
        files = (Path(top, name) for name in names if name[0] != "." and (name.endswith(".py") or not only_code))
        yield from filter(os.path.isfile, files)


def _within_limits(files: Iterator[Path]) -> list[Path] | None:
    kept, size = [], 0
    for file in files:
        kept.append(file)
        with suppress(OSError):
            size += file.stat().st_size
        if len(kept) > MOST_FILES or size > MOST_BYTES:
            return None
    return kept
