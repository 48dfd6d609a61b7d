"""Reads and writes Minari's data sets, with Minari."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from torch.utils._pytree import tree_leaves, tree_map

from ding_like.data.datasets.steps import Steps
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import ConfigError, UsageError
from ding_like.run.files import write_atomically, writing

_EPISODES, _METADATA = "main_data.hdf5", "metadata.json"
_VERSION = r"-v\d+$"
_DAMAGE = (OSError, ValueError, KeyError, AssertionError)


def _minari(module: str = "minari") -> Any:
    if not all(map(find_spec, ("minari", "h5py", "PIL"))):
        raise UsageError("Minari's data sets need ding_like's `data` extra: in its clone, pip install '.[data]'")
    return import_module(module)


class MinariSource:
    def __init__(self, name: str) -> None:
        """`name` is a data set's folder, or the id of one that is on this machine."""
        self.name, path = name, Path(name).expanduser()
        folder = next((it for it in (path / "data", path) if (it / _METADATA).is_file()), None)
        minari = _minari()
        try:
            if folder is None and not re.search(_VERSION, name):
                raise FileNotFoundError
            self._data = minari.load_dataset(name) if folder is None else minari.MinariDataset(folder)
        except FileNotFoundError:
            raise ConfigError(
                f"the data {name!r} is no .npz file, no folder with a Minari data set, and no id of one on this "
                "machine. `minari download ID` fetches a public one."
            ) from None
        except _DAMAGE as error:
            raise ConfigError(f"Minari cannot open {name}: {error}") from None
        self.steps, self.episodes = int(self._data.total_steps), int(self._data.total_episodes)

    @property
    def spaces(self) -> Spaces:
        seen, infos = self._data.observation_space, next(self._episodes()).infos or {}
        source: Any = "obs" if isinstance(seen, Dict) and MASK in seen.spaces else "info" if MASK in infos else None
        spaces = Spaces(seen, self._data.action_space)
        return Spaces(seen, spaces.action, source) if spaces.choices else spaces

    def read(self) -> Iterator[Steps]:
        for number, episode in enumerate(self._episodes()):
            count, masks = len(episode.rewards), (episode.infos or {}).get(MASK)
            one_more = {
                len(leaf) - 1 for it in (episode.observations, masks) if it is not None for leaf in tree_leaves(it)
            }
            if one_more | {len(episode.terminations), len(episode.truncations)} != {count} or not count:
                raise ConfigError(
                    f"in {self.name}, episode {number} has {count} rewards, but not as many flags, and one "
                    "observation and mask more"
                )
            terminated, truncated = np.zeros((2, count), bool)
            terminated[-1], truncated[-1] = episode.terminations[-1], not episode.terminations[-1]
            obs, next_obs = _now_and_next(episode.observations)
            masks = None if masks is None else _now_and_next(masks)
            yield Steps(
                self.name, number, obs, next_obs, episode.actions, episode.rewards, terminated, truncated, masks
            )

    def _episodes(self) -> Iterator[Any]:
        try:
            yield from self._data.iterate_episodes()
        except _DAMAGE as error:
            raise ConfigError(f"Minari cannot read {self.name}: {error}") from None


def _now_and_next(values: Any) -> tuple[Any, Any]:
    return tree_map(lambda leaf: leaf[:-1], values), tree_map(lambda leaf: leaf[1:], values)


class MinariWriter:
    """Writes a new data set, which is whole after each episode.

    A kill during a write can ruin an HDF5 file. So two copies take turns, and `data` links to the one at rest.
    """

    def __init__(self, path: Path, spaces: Spaces, env_spec: Any) -> None:
        storage, version = _minari("minari.dataset.minari_storage").MinariStorage, _minari().__version__
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise UsageError(f"{path} already exists. Choose a new folder for the recording.")
        name = re.sub(r"[^\w-]", "-", path.resolve().name)
        facts = {"dataset_id": name if re.search(_VERSION, name) else f"{name}-v0", "minari_version": version}
        self._path, self._copies, self._behind = path, [], list[Any]()
        path = path.absolute()  # Minari fails to measure a folder by a relative path
        with writing(path):
            (path / "data").mkdir(parents=True)
            for folder in (path / ".copy-0", path / ".copy-1"):
                copy = storage.new(
                    folder, spaces.observation, spaces.action, _if_storable(env_spec), jpeg_encoding=False
                )
                copy.update_metadata(facts)
                self._copies.append(copy)

    def add(self, **parts: Any) -> None:
        """Add an episode, whose parts have the names of Minari's `EpisodeBuffer`."""
        episode, copy = _minari("minari.data_collector").EpisodeBuffer(**parts), self._copies[0]
        data = self._path / "data"
        with writing(self._path):
            try:
                copy.update_episodes([*self._behind, episode])
            except BlockingIOError:  # a reader still has this copy open, and may keep it
                shutil.copyfile(copy.data_path / _EPISODES, self._path / ".next")
                (self._path / ".next").replace(copy.data_path / _EPISODES)
                copy.update_episodes([*self._behind, episode])
            os.link(copy.data_path / _EPISODES, self._path / ".next")
            (self._path / ".next").replace(data / _EPISODES)
        write_atomically(data / _METADATA, (copy.data_path / _METADATA).read_bytes())
        self._copies, self._behind = self._copies[::-1], [episode]

    def close(self) -> None:
        for copy in self._copies:
            shutil.rmtree(copy.data_path)
        if not self._behind:
            (self._path / "data").rmdir()


def _if_storable(env_spec: Any) -> Any:
    with suppress(AttributeError, TypeError, ValueError):  # a function or a class cannot be written as JSON
        env_spec.to_json()
        return env_spec
    return None
