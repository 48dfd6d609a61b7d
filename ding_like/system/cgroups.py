"""Finds the control groups that limit this process."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def cgroup_folders(resource: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in cgroup v2 and in v1's `cpu` or `memory` tree."""
    try:
        groups, mounts = (os.fsdecode((_PROC / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for mount in mounts:
        fields = mount.split()
        root, mounted_at, kind, options = fields[3], fields[4], fields[fields.index("-") + 1], fields[-1].split(",")
        controller = "" if kind == "cgroup2" else resource if kind == "cgroup" and resource in options else None
        if controller in paths and (path := PurePosixPath(paths[controller])).is_relative_to(root):
            inside = path.relative_to(root)
            yield from (Path(mounted_at, level) for level in (inside, *inside.parents))
