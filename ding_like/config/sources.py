"""Reads one layer of a config: from a mapping, a file or a `KEY=VALUE` text."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ding_like.config.upgrade import upgraded
from ding_like.errors import ConfigError
from ding_like.run.plain_config import MAX_DEPTH, plain
from ding_like.run.yaml_text import Loader
from ding_like.values.tree import nested

MAX_FILE_BYTES = 2**20

Source = Mapping[str, Any] | str | os.PathLike[str]
PATH_KEYS = ("init_from", "data")


def read_layer(config: Source) -> dict[str, Any]:
    if not isinstance(config, Mapping | str | os.PathLike):
        raise ConfigError(f"a config is a dict or the path of a file, not a {type(config).__name__}")
    return upgraded(plain(config)) if isinstance(config, Mapping) else read_file(config)


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    return upgraded(read_as_written(path))


def read_as_written(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES} bytes")
        if file.suffix.lower() == ".json":
            layer = json.loads(content, object_pairs_hook=_without_duplicates)
        else:
            layer = yaml.load(content, Loader)
        if not isinstance(layer, dict | None):
            raise ValueError("it must hold keys with values, such as `seed: 1`")
        return plain(layer or {})
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read the config {file}: {_reason(error)}") from None


def read_assignment(text: str) -> dict[str, Any]:
    key, value = split_assignment(text, "--set takes KEY=VALUE, such as learn.batch_size=64")
    return plain(nested({key: read_value(value, f"--set {key}")}))


def split_assignment(text: str, usage: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    names = [name.strip() for name in key.split(".")]
    if not equals or not all(names):
        raise ConfigError(f"{usage}, but got {text!r}")
    return ".".join(names), value


def read_value(text: str, source: str) -> Any:
    try:
        return yaml.load(text, Loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read the value of {source} as YAML: {_reason(error)}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} stands twice")
    return dict(pairs)


def _reason(error: BaseException) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, at line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"it is not UTF-8 text ({error.reason}, at byte {error.position}). Save it as UTF-8."
    if isinstance(error, json.JSONDecodeError):
        return f"{error}. JSON takes no comments and no trailing commas, but YAML does"
    if isinstance(error, RecursionError):
        return f"it is nested more than {MAX_DEPTH} levels deep"
    return getattr(error, "strerror", None) or str(error)


def with_absolute_paths(layer: Mapping[str, Any]) -> dict[str, Any]:
    """The layer with paths that a resume finds from any folder. An id stays as it is."""

    def absolute(name: Any) -> Any:
        if isinstance(name, list | tuple):
            return list(map(absolute, name))
        return str(Path(name).absolute()) if isinstance(name, str | os.PathLike) and Path(name).exists() else name

    return {**layer} | {key: absolute(layer[key]) for key in PATH_KEYS if key in layer}
