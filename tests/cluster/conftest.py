import os
import shutil
from functools import cache

import pytest

import ding_like
from tests.cluster.hosts import Host, build_network
from tests.support import short

if "DING_LIKE_TEST_CLUSTER" not in os.environ:  # `make test-cluster` runs them, inside `tests/cluster/run`
    collect_ignore_glob = ["test_*.py"]


def pytest_runtest_setup(item):
    """A file that is named on the command line is collected all the same."""
    if "DING_LIKE_TEST_CLUSTER" not in os.environ:
        pytest.skip("it changes the host's name, mounts and network, so it runs only through tests/cluster/run")


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    build_network(folder := tmp_path_factory.mktemp("network"))
    hosts = [Host(name, folder) for name in ("n1", "n2", "n3")]
    yield hosts
    for host in hosts:
        host.close()


@pytest.fixture
def hosts(network):
    """With empty disks."""
    for host in network:
        for entry in host.disk.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return network


@pytest.fixture(scope="session")
def alone():
    """The weights that one process gives."""
    return cache(lambda algo, **changes: ding_like.train(short(algo, **changes))["weights_sha256"])
