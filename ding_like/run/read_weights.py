"""Remembers which statistics go with the weights that a script has read, in case that it trains on from them."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from ding_like.run import checkpoint

_statistics: dict[bytes, dict[str, Any]] = {}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a file under a run's `ckpt/`. Reading it runs no stored code."""
    saved = checkpoint.read_checkpoint(path)
    for policy in saved.get("policies", {"": saved}).values() if isinstance(saved.get("policies", {}), dict) else ():
        for weights in policy.get("model", {}).values() if "config" in policy else ():
            if weights.size > 1 and weights.min() < weights.max():  # constant ones could be any model's
                _statistics[_digest(weights)] = policy.get("normalizer", {})
    return saved


def statistics_for(weights: Iterable[Any]) -> dict[str, Any] | None:
    """Those of the checkpoint that any of these arrays is from."""
    digests = map(_digest, weights if _statistics else ())
    return next((_statistics[it] for it in digests if it in _statistics), None)


def _digest(weights: Any) -> bytes:
    return xxh3_128_digest(np.ascontiguousarray(weights).data)
