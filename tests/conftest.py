import gc
import math
import os
import re
import signal

import pytest
import torch
from hypothesis import settings

from ding_like.envs.managers import choice
from ding_like.framework.parallel import runner
from ding_like.run import read_weights

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # test traffic stays on loopback
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` would have it ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and so would `nohup`


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DITASK_TOKEN", tmp_path.name)


@pytest.fixture(autouse=True)
def seeded_torch():
    """Or a test's random tensors would depend on which tests its worker ran before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def no_checkpoint_read():
    read_weights.statistics_by_digest.clear()


@pytest.fixture(autouse=True)
def envs_in_this_process(request, monkeypatch):
    """On a busy machine `auto` starts workers for toy envs, which takes longer than these tests' runs do."""
    if request.path.parent.name in ("capture", "learning", "model", "policy"):
        monkeypatch.setattr(choice, "WORTH_WORKERS_S", math.inf)


@pytest.fixture
def light_nodes(monkeypatch):
    """Nodes that need no torch start three times as fast without it."""
    monkeypatch.setattr(runner, "_WORTH_SHARING", ())


def pytest_configure(config):
    """CUDA reads the variable once in a process, so a session has either the GPU's tests or the others."""
    if not re.fullmatch(r"gpu( and (not )?\w+)*", config.getoption("markexpr").strip()):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device, and `pytest -m gpu`")
