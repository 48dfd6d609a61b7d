"""Remembers which statistics go with the weights that a script has read, in case that it trains on from them."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from ding_like.run import checkpoint

statistics_by_digest: dict[bytes, dict[str, Any]] = {}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a file under a run's `ckpt/`. Reading it runs no stored code."""
    saved = checkpoint.read_whole(path)
    for policy in saved.get("policies", {"": saved}).values() if isinstance(saved.get("policies", {}), dict) else ():
        if "config" in policy and "model" in policy:
            statistics_by_digest.update(dict.fromkeys(digests(policy["model"].values()), policy.get("normalizer", {})))
    return saved


def digests(weights: Iterable[Any]) -> set[bytes]:
    """Constant arrays are left out, since they could be any model's."""
    return {xxh3_128_digest(np.ascontiguousarray(it).data) for it in weights if it.size and it.min() < it.max()}
