"""Reads arrays with D4RL's names, from a mapping or an `.npz` file."""

import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch.utils._pytree import tree_leaves, tree_map

from ding_like.data.datasets.steps import Steps
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import ConfigError, suggest
from ding_like.system.memory import require_memory
from ding_like.values.tree import Tree

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations", "action_masks")
_COPIES = 3
"""While they are read, the arrays are held as given, with their next observations, and in the replay."""


class ArraySource:
    def __init__(self, source: Mapping[str, Any] | Path) -> None:
        self._source, self.name = source, str(source) if isinstance(source, Path) else "the arrays"

    @property
    def spaces(self) -> Spaces:
        """What the arrays show: any observations, and actions from their lowest to their highest value."""
        arrays = self._arrays
        in_obs = isinstance(arrays["observations"], dict) and MASK in arrays["observations"]
        masks = arrays["observations"][MASK] if in_obs else arrays.get("action_masks")
        action = _space_of(arrays["actions"], True)
        if isinstance(action, Discrete) and isinstance(masks, np.ndarray):
            action = Discrete(masks.shape[-1])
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
        for key in (it for it in given if it not in (*_NEEDED, *_OPTIONAL)):
            if (hint := suggest(key, [it for it in _OPTIONAL if it not in given])) or key.startswith("trunc"):
                raise ConfigError(f"{self.name} has the key {key!r}, which is not read.{hint or ' Name it timeouts.'}")
        try:
            arrays = {key: _as_arrays(given[key]) for key in (*_NEEDED, *_OPTIONAL) if key in given}
        except ValueError as error:
            raise ConfigError(f"{self.name} cannot be read: {error}") from None
        lengths = {key: {len(leaf) for leaf in tree_leaves(it)} for key, it in arrays.items()}
        if len(counts := set().union(*lengths.values())) > 1 or 0 in counts:
            each = ", ".join(f"{key} {' and '.join(map(str, sorted(own)))}" for key, own in lengths.items())
            raise ConfigError(f"{self.name} must have a row for each step under every key, but the lengths are {each}")
        return arrays

    @cached_property
    def _steps(self) -> Steps:
        arrays = self._arrays
        obs, terminated = arrays["observations"], self._flags("terminals")
        truncated = self._flags("timeouts") if "timeouts" in arrays else np.zeros_like(terminated)
        if (next_obs := arrays.get("next_observations")) is not None:  # a jump also ends an episode
            for later, following in zip(tree_leaves(obs), tree_leaves(next_obs), strict=False):
                if later.shape == following.shape:
                    truncated[:-1] |= (later[1:] != following[:-1]).any(tuple(range(1, later.ndim)))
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
        if flags.size != len(flags) or not np.isin(flags, (0, 1)).all():
            raise ConfigError(f"in {self.name}, {key} must be true or false for each step")
        return flags.ravel().astype(bool)


def _without_cut_steps(steps: Steps) -> Steps:
    """What a step at a time limit led to is not recorded, so the step before it ends the episode."""
    kept, truncated = ~steps.truncated, np.append(steps.truncated[1:], False) & ~steps.terminated
    if not kept.any():
        raise ConfigError(f"{steps.source} has no step whose next observation is known")
    parts = steps._replace(truncated=truncated)[2:]
    rows: list[Any] = [None if it is None else tree_map(lambda leaf: leaf[kept], it) for it in parts]
    return Steps(steps.source, steps.first_episode, *rows)


def _load(path: Path) -> Tree:
    """A key such as `observations/image` is a part of a nested value."""
    arrays: Tree = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(_COPIES * sum(it.file_size for it in archive.infolist()), str(path), "Use a part of it")
        with np.load(path) as file:
            for key in (it for it in file if it.partition("/")[0] not in ("infos", "metadata")):
                *parents, last = key.split("/")
                reduce(lambda node, part: node.setdefault(part, {}), parents, arrays)[last] = file[key]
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
