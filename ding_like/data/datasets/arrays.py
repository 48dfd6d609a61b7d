"""Reads arrays with D4RL's names, from a mapping or an `.npz` file."""

import logging
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ding_like.data.datasets.steps import Steps
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import ConfigError, suggest
from ding_like.system.memory import require_memory
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = {
    "timeouts": "time_?outs?|trunc.*",
    "next_observations": "next_?(obs|state).*",
    "action_masks": "action_?masks?",
}
"""Each with the other spellings that would be left unread in silence."""
_ROUNDING = 1e-6
_COPIES = 3
"""While they are read, the arrays are held as given, with their next observations, and in the replay."""


class ArraySource:
    def __init__(self, source: Mapping[str, Any] | Path) -> None:
        self._source, self.name = source, str(source) if isinstance(source, Path) else "the dict of arrays"

    @property
    def spaces(self) -> Spaces:
        """What the arrays show: any observations, and actions from their lowest to their highest value."""
        arrays = self._arrays
        in_obs = isinstance(arrays["observations"], dict) and MASK in arrays["observations"]
        masks = arrays["observations"][MASK] if in_obs else arrays.get("action_masks")
        action = _space_of(arrays["actions"], True)
        if isinstance(action, Discrete) and isinstance(masks, np.ndarray):
            action = Discrete(masks.shape[-1])
        if isinstance(action, Box) and not (arrays["actions"] % 1).any():
            logger.warning(
                "The actions in %s are floats, so they count as continuous, though all are whole.", self.name
            )
        source: Any = None if masks is None else "obs" if in_obs else "info"
        return Spaces(_space_of(arrays["observations"], False), action, source)

    @property
    def steps(self) -> int:
        return len(self._steps.terminated)

    @property
    def episodes(self) -> int:
        return int(np.count_nonzero(self._steps.terminated | self._steps.truncated))

    def read(self) -> Iterator[Steps]:
        yield self._steps
        del self._steps, self._arrays

    @cached_property
    def _arrays(self) -> Tree:
        given = _load(self._source) if isinstance(self._source, Path) else self._source
        if missing := [key for key in _NEEDED if key not in given]:
            hint = suggest(missing[0], given).replace("Did you mean", "Is that") or f" It has {', '.join(given)}."
            raise ConfigError(f"{self.name} must have the key {missing[0]!r}.{hint}")
        for name, pattern in _OPTIONAL.items():
            if name not in given and (near := [it for it in given if re.fullmatch(pattern, str(it), re.IGNORECASE)]):
                raise ConfigError(f"{self.name} has the key {near[0]!r}, which is not read. Name it {name}.")
        try:
            arrays = {key: _as_arrays(given[key]) for key in (*_NEEDED, *_OPTIONAL) if key in given}
        except ValueError as error:
            raise ConfigError(f"{self.name} cannot be read: {error}") from None
        lengths = {key: {len(leaf) for leaf in tree_leaves(it)} for key, it in arrays.items()}
        if len(counts := set().union(*lengths.values())) > 1 or 0 in counts:
            each = ", ".join(f"{key} {' and '.join(map(str, sorted(own)))}" for key, own in lengths.items())
            raise ConfigError(f"{self.name} must have a row for each step under every key, but the lengths are {each}")
        require_memory(_COPIES * sum(it.nbytes for it in tree_leaves(arrays)), self.name, "Use a part of it")
        return arrays

    @cached_property
    def _steps(self) -> Steps:
        arrays = self._arrays
        obs, terminated = arrays["observations"], self._flags("terminals")
        truncated = self._flags("timeouts") if "timeouts" in arrays else np.zeros_like(terminated)
        if (next_obs := arrays.get("next_observations")) is not None:  # a jump also ends an episode
            for later, following in zip(tree_leaves(obs), tree_leaves(next_obs), strict=False):
                if later.shape == following.shape:
                    truncated[:-1] |= _differ(later[1:], following[:-1])
        truncated[-1] = True
        truncated &= ~terminated
        ends = terminated | truncated
        following = np.arange(len(ends)) + ~ends
        masks = None
        if "action_masks" in arrays:  # after an episode's end the mask is unknown, so it allows everything
            allowed = tree_map(
                lambda it: np.where(ends.reshape(-1, *[1] * (it.ndim - 1)), 1, it[following]), arrays["action_masks"]
            )
            masks = arrays["action_masks"], allowed
        shifted = tree_map(lambda leaf: leaf[following], obs) if next_obs is None else next_obs
        steps = Steps(self.name, 0, obs, shifted, arrays["actions"], arrays["rewards"], terminated, truncated, masks)
        return steps if next_obs is not None else _without_cut_steps(steps)

    def _flags(self, key: str) -> Any:
        flags = self._arrays[key]
        if not isinstance(flags, np.ndarray) or flags.size != len(flags) or not np.isin(flags, (0, 1)).all():
            raise ConfigError(f"in {self.name}, {key} must be true or false for each step")
        return flags.ravel().astype(bool)


def _differ(one: Any, other: Any) -> Any:
    """For each row. Rounding is no difference, and neither is a NaN, which is refused later."""
    is_float = one.dtype.kind == other.dtype.kind == "f"
    with np.errstate(invalid="ignore"):
        apart = np.abs(one - other) > _ROUNDING * np.abs(one) if is_float else one != other
    return apart.any(tuple(range(1, one.ndim)))


def _without_cut_steps(steps: Steps) -> Steps:
    """What a step at a time limit led to is not recorded, so the step before it ends the episode."""
    kept, truncated = ~steps.truncated, np.append(steps.truncated[1:], False) & ~steps.terminated
    if not kept.any():
        raise ConfigError(f"{steps.source} has no step whose next observation is known")
    shorter: Steps = tree_map_only(np.ndarray, lambda leaf: leaf[kept], steps._replace(truncated=truncated))
    return shorter


def _load(path: Path) -> Tree:
    """A key such as `observations/image` is a part of a nested value. Of other keys only the names are read."""
    arrays: Tree = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(_COPIES * sum(it.file_size for it in archive.infolist()), str(path), "Use a part of it")
        with np.load(path) as file:
            for key in file:
                *parents, last = parts = key.split("/")
                if parts[0] in (*_NEEDED, *_OPTIONAL):
                    reduce(lambda node, part: node.setdefault(part, {}), parents, arrays)[last] = file[key]
                else:
                    arrays[parts[0]] = None
    except ConfigError:
        raise
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise ConfigError(f"cannot read {path} as an .npz file of numeric arrays: {error}") from None
    return arrays


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_arrays(value[key]) for key in sorted(value, key=str)}
    return tuple(map(_as_arrays, value)) if type(value) is tuple else np.atleast_1d(value)


def _space_of(values: Any, is_action: bool) -> Any:
    if isinstance(values, dict):
        return Dict([(key, _space_of(it, is_action)) for key, it in values.items()])
    if isinstance(values, tuple):
        return Tuple([_space_of(it, is_action) for it in values])
    if values.dtype.kind not in "biuf":
        raise ConfigError(f"recorded observations and actions must be numeric, not {values.dtype}")
    if values.dtype.kind != "f" and (is_action or values.ndim == 1):
        low, high = np.minimum(values.min(0), 0).astype(np.int64), values.max(0).astype(np.int64)
        is_one = values.size == len(values)
        return (
            Discrete(int((high - low).item()) + 1, start=low.item())
            if is_one
            else MultiDiscrete(high - low + 1, start=low)
        )
    if is_action:
        finite = np.where(np.isfinite(values), values, 0)
        return Box(np.asarray(finite.min(0)), np.asarray(finite.max(0)), values.shape[1:], values.dtype)
    shape = values.shape[1:]
    return Box(0, 255, shape, np.uint8) if values.dtype == np.uint8 else Box(-np.inf, np.inf, shape)
