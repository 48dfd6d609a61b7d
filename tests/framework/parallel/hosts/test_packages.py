"""The hosts of a run compare the packages that decide its result."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from ding_like.errors import PipelineError
from ding_like.framework import task
from ding_like.system.package_versions import package_versions
from tests.framework.parallel.hosts.test_launchers import add_up, pair, together


@pytest.mark.slow
@pytest.mark.usefixtures("light_nodes")
def test_another_release_is_refused_but_not_another_build():
    def main():
        np.__version__ = ["2.0.0+cpu", "2.0.0+cu130", "2.1.0"][task.router.node_id]
        add_up()

    for error in together(main, *pair()):
        assert isinstance(error, PipelineError)
        assert all(word in str(error) for word in ("node 2", "has numpy", "2.0.0", "2.1.0"))


@pytest.mark.parametrize("env_id", ["mazes.envs:make", "Maze-v0"])
def test_the_envs_own_package_counts_and_an_unrelated_one_does_not(env_id, monkeypatch):
    monkeypatch.setitem(gym.registry, "Maze-v0", gym.envs.registration.EnvSpec("Maze-v0", "mazes.envs:Maze"))
    monkeypatch.setitem(sys.modules, "mazes", SimpleNamespace(__version__="1.2+local"))
    versions = package_versions({"env": {"id": env_id}})
    assert (versions["mazes"], versions["gymnasium"]) == ("1.2", gym.__version__)
    assert "pytest" not in versions


@pytest.mark.parametrize(("env_id", "simulators"), [("Hopper-v5", {"mujoco"}), ("LunarLander-v3", {"box2d"})])
def test_only_the_simulator_of_the_runs_env_counts(env_id, simulators):
    assert package_versions({"env": {"id": env_id}}).keys() - {"numpy", "torch", "gymnasium"} == simulators
