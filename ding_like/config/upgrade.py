"""Reads a config that an earlier version stored, so that its run goes on with the arithmetic that it had."""

from collections.abc import Mapping
from typing import Any

from ding_like.values.tree import leaves

_IN_EVERY_STORED = {"run_dir", "env.max_retry", "model.dueling", "learn.double_q", "replay.warmup", "log.tensorboard"}
"""No config that a person writes has all of these."""
_BEFORE_THE_KEY = {
    "env": {"take_over_wrappers": False},
    "model": {"scale_inputs": False},
    "learn": {"max_kl": None, "train_mode": True},
}
_MEANT_UNSET = {"start_timeout": 300, "reset_timeout": 120, "step_timeout": 60}


def is_stored(layer: Mapping[str, Any]) -> bool:
    """True if the layer is the whole config that a run stored."""
    return dict(leaves(dict(layer))).keys() >= _IN_EVERY_STORED


def is_from_earlier_version(layer: dict[str, Any]) -> bool:
    return is_stored(layer) and "take_over_wrappers" not in layer["env"]


def upgraded(layer: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an earlier version's stored config lacks. Any other layer is returned unchanged."""
    if not is_from_earlier_version(layer):
        return layer
    layer = layer | {section: values | layer[section] for section, values in _BEFORE_THE_KEY.items()}
    layer["env"] |= {key: "auto" for key, seconds in _MEANT_UNSET.items() if layer["env"].get(key) == seconds}
    return layer
