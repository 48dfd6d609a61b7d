"""Digests of the code that a host runs, by which the hosts of one run make sure that it is the same."""

import hashlib
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import ding_like

_INSTALLED = {"site-packages", "dist-packages"}


@cache
def own_version() -> str:
    """With a digest of the source, since two checkouts may have the same number."""
    root = Path(ding_like.__file__).parent
    files = sorted(
        file for file in root.rglob("*") if file.suffix in (".py", ".c") and root / "example" not in file.parents
    )
    return f"{ding_like.__version__} ({_digest(b''.join(file.read_bytes() for file in files))})"


def users_modules() -> dict[str, str]:
    """Those that are imported, and are neither installed nor the launching script, which may differ by host."""
    found, library = {}, sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        known = vars(module) if type(module) is ModuleType else {}
        file = str(known.get("__file__"))
        if not file.endswith(".py") or file.startswith(library) or _INSTALLED.intersection(Path(file).parts):
            continue
        if name.partition(".")[0] not in ("ding_like", "__main__", "__mp_main__"):
            with suppress(OSError, AttributeError, KeyError):
                found[name] = _digest(known["__loader__"].get_data(file))  # it may be in a zip
    return found


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]
