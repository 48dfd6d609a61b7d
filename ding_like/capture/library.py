"""Loads the build of the kernels that suits this processor. Installing the package makes the builds."""

import ctypes
import zlib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

BUILDS = ("avx512", "avx2", "plain")
"""Fastest first. A processor that runs one build also runs all later ones."""


class Unavailable(Exception):
    pass


class Library:
    def __init__(self, build: str) -> None:
        spec = find_spec(f"{__package__}._kernels_{build}")
        if spec is None or spec.origin is None:
            raise Unavailable("no C compiler was there to build them when ding_like was installed")
        try:
            library: Any = ctypes.CDLL(spec.origin)
        except OSError as error:
            raise Unavailable(str(error)) from None
        library.source_checksum.restype, library.names.restype = ctypes.c_uint32, ctypes.c_char_p
        sources = sorted(Path(__file__).with_name("kernels").glob("*.[ch]"))
        if library.source_checksum() != zlib.crc32(b"".join(map(Path.read_bytes, sources))):
            raise Unavailable("their source has changed since ding_like was installed")
        self.codes = {name: code for code, name in enumerate(library.names().decode().split())}
        self.run = library.run
        self.run.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        self.threads = 1
        """How many threads share a large instruction. It changes no bit of the result."""


def usable_builds() -> tuple[str, ...]:
    best = torch.backends.cpu.get_cpu_capability().lower()
    return BUILDS[BUILDS.index(best) if best in BUILDS else -1 :]


@cache
def load() -> Library:
    return Library(usable_builds()[0])


def load_if_built() -> Library | None:
    with suppress(Unavailable):
        return load()
    return None
