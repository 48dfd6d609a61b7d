"""The package is described in pyproject.toml. This adds the update's kernels, which it can do without."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup

SOURCE = "ding_like/capture/kernels.c"
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
BUILDS = {"plain": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

setup(
    ext_modules=[
        Extension(
            f"ding_like.capture._kernels_{name}",
            [SOURCE],
            define_macros=[("SOURCE_CHECKSUM", f"{zlib.crc32(Path(SOURCE).read_bytes())}u")],
            extra_compile_args=[*FLAGS, *flags],
            libraries=["m"],
            optional=True,
        )
        for name, flags in BUILDS.items()
    ]
)
