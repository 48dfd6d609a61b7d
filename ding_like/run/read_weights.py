"""Remembers which statistics go with the weights that a script has read, in case that it trains on from them."""

import os
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from ding_like.run import checkpoint

_statistics: dict[bytes, dict[str, Any]] = {}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a file under a run's `ckpt/`. Reading it runs no stored code."""
    saved = checkpoint.read_checkpoint(path)
    for policy in saved.get("policies", {"": saved}).values() if isinstance(saved.get("policies", {}), dict) else ():
        if "config" in policy and policy.get("normalizer", {}).get("obs"):
            for weights in policy["model"].values():
                if weights.size > 1 and weights.min() < weights.max():
                    _statistics[_digest(weights)] = policy["normalizer"]
    return saved


def statistics_for(weights: Any) -> dict[str, Any] | None:
    return _statistics.get(_digest(weights)) if _statistics else None


def _digest(weights: Any) -> bytes:
    return xxh3_128_digest(np.ascontiguousarray(weights).data)
