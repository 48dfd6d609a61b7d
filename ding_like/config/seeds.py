"""Independent random streams from the run's seed."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, index: int = 0, run: int = 0) -> np.random.Generator:
    """A random generator that depends on these arguments alone, never on the node or on what was drawn before."""
    key = (zlib.crc32(purpose.encode()), index, *[run] * bool(run))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
