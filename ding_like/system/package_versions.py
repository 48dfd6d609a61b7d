"""Lists the versions of the packages that affect a run's result, so that its hosts can compare them."""

import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any


def package_versions(config: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the versions by name, without build suffixes, so that torch's CPU and CUDA builds of a release agree."""
    names: list[str] = [name for name in ("numpy", "torch", "gymnasium") if name in sys.modules]
    names += _env_packages((config["env"]["id"] if config else None) or "")
    return {name: version.partition("+")[0] for name in names if name and (version := _version_of(name))}


def core_versions() -> dict[str, str | None]:
    """The versions that a host needs to join a run, without importing any of the packages."""
    return {name: (_version_of(name) or "none").partition("+")[0] for name in ("torch", "numpy", "gymnasium")}


def _env_packages(env_id: str) -> list[str]:
    module, _, name = env_id.rpartition(":")
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(name)
    maker = getattr(registered, "entry_point", None) or ""
    path = (maker if isinstance(maker, str) else getattr(maker, "__module__", "")).partition(":")[0].split(".")
    # Gymnasium names the folders of its envs after their simulators, as in gymnasium.envs.mujoco.
    simulator = path[2:3] if path[0] == "gymnasium" else []
    return [module.partition(".")[0], path[0], *simulator]


def _version_of(name: str) -> str | None:
    """Return a package's version, if need be from its metadata: only the env workers may have imported a simulator."""
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
