"""The package is described in pyproject.toml. This adds its C code, which it can do without."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup

SOURCES = sorted(Path("ding_like/capture/kernels").glob("*.[ch]"))
CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, SOURCES)))
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden", "-pthread"]
BUILDS = {"plain": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

KERNELS = [
    Extension(
        f"ding_like.capture._kernels_{name}",
        [str(it) for it in SOURCES if it.suffix == ".c"],
        depends=list(map(str, SOURCES)),
        define_macros=[("SOURCE_CHECKSUM", f"{CHECKSUM}u")],
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread"],
        libraries=["m"],
        optional=True,
    )
    for name, flags in BUILDS.items()
]

setup(ext_modules=[*KERNELS, Extension("ding_like.capture._probes", ["ding_like/capture/probes.c"], optional=True)])
