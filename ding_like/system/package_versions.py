"""The versions of the packages that decide a run's result, for its hosts to compare."""

import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any


def package_versions(config: Mapping[str, Any] | None) -> dict[str, str]:
    """The build is left out, so torch's CPU and CUDA builds of one release agree."""
    names: list[str] = [name for name in ("numpy", "torch", "gymnasium") if name in sys.modules]
    names += _env_packages((config["env"]["id"] if config else None) or "")
    return {name: version.partition("+")[0] for name in names if name and (version := _version_of(name))}


def _env_packages(env_id: str) -> list[str]:
    module, _, name = env_id.rpartition(":")
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(name)
    maker = getattr(registered, "entry_point", None) or ""
    path = (maker if isinstance(maker, str) else getattr(maker, "__module__", "")).partition(":")[0].split(".")
    # Gymnasium names the folders of its envs after their simulators, as in gymnasium.envs.mujoco.
    simulator = path[2:3] if path[0] == "gymnasium" else []
    return [module.partition(".")[0], path[0], *simulator]


def _version_of(name: str) -> str | None:
    """A simulator may be imported only in the env workers."""
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
