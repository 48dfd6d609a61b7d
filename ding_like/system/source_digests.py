"""Computes digests of source code, so that the hosts of a run can check that they run the same code."""

import hashlib
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from zipimport import zipimporter

import ding_like

_INSTALLED = {"site-packages", "dist-packages"}


@cache
def own_version() -> str:
    """Return ding_like's version with a digest of its source, since two checkouts may have the same version number."""
    root = Path(ding_like.__file__).parent
    files = sorted(
        file for file in root.rglob("*") if file.suffix in (".py", ".c") and root / "example" not in file.parents
    )
    return f"{ding_like.__version__} ({_digest(b''.join(file.read_bytes() for file in files))})"


def users_modules() -> dict[str, str]:
    """Return digests, by module name, of the script and of the imported modules that are not installed packages."""
    found, library = {}, sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        known = vars(module) if type(module) is ModuleType else {}
        file = str(known.get("__file__"))
        if not file.endswith(".py") or file.startswith(library) or _INSTALLED.intersection(Path(file).parts):
            continue
        if name.partition(".")[0] not in ("ding_like", "__mp_main__"):
            loader = known.get("__loader__")
            with suppress(OSError):
                found[name] = _digest(
                    loader.get_data(file) if isinstance(loader, zipimporter) else Path(file).read_bytes()
                )
    return found


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]
