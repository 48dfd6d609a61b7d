"""Prints pip constraints that hold each dependency at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

NOT_LOWERED = {"gym", "torch"}
"""pip can no longer build gym 0.21. Another torch than that of constraints.txt is a download of several GB."""


def lowest_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (re.match(r"([\w.-]+).*?>=([\w.]+)", requirement) for group in groups for requirement in group)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound and bound[1] not in NOT_LOWERED]


if __name__ == "__main__":
    print(*lowest_versions(), sep="\n")
