"""`Dataset`: recorded episodes from one source or several."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ding_like.data.datasets.arrays import ArraySource
from ding_like.data.datasets.minari_files import MinariSource
from ding_like.data.datasets.steps import as_rollout
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError
from ding_like.values.tree import Tree

Source = str | os.PathLike[str] | Mapping[str, Any]


class Dataset:
    """A Minari data set's folder or id, an `.npz` file, a dict of arrays, or a list of those.

    Nothing is read until it is needed, so only the node that learns holds the steps.
    """

    def __init__(self, source: Source | Sequence[Source]) -> None:
        self._given = list(source) if isinstance(source, list | tuple) else [source]
        if not self._given or not all(isinstance(it, str | os.PathLike | Mapping) for it in self._given):
            raise ConfigError(f"data is a path, a Minari id or a dict of arrays, not {source!r:.80}. See --data.")

    @cached_property
    def spaces(self) -> Spaces:
        """Those of the first source."""
        return self._sources[0].spaces

    @property
    def steps(self) -> int:
        return sum(it.steps for it in self._sources)

    @property
    def episodes(self) -> int:
        return sum(it.episodes for it in self._sources)

    def rollouts(self, spaces: Spaces | None = None) -> Iterator[Tree]:
        """Yield whole episodes as `[steps, 1, ...]` arrays, checked against an env's `spaces` or the data's own."""
        spaces = spaces or self.spaces
        return (as_rollout(steps, spaces) for source in self._sources for steps in source.read())

    @cached_property
    def _sources(self) -> list[ArraySource | MinariSource]:
        sources = list(map(_opened, self._given))
        if empty := [it.name for it in sources if isinstance(it, MinariSource) and not it.steps]:
            raise ConfigError(f"{empty[0]} has no steps")
        return sources


def _opened(source: Any) -> ArraySource | MinariSource:
    if isinstance(source, Mapping):
        return ArraySource(source)
    path = Path(source).expanduser()
    return ArraySource(path) if path.is_file() or path.suffix.lower() == ".npz" else MinariSource(str(source))
