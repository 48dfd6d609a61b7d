"""A row of the metrics."""

from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]
RESUMED = "resumed"
"""Marks the row at which a run went on from a checkpoint. Up to format 3, the rows that it undid stand before it."""
STAMPS = ("env_step", "train_iter", "total_step", "wall_s")


def step_of(row: Mapping[str, Any]) -> int:
    return next((int(row[name]) for name in STAMPS if name in row), 0)
