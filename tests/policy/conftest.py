import math

import pytest

from ding_like.envs.managers import choice


@pytest.fixture(autouse=True)
def envs_in_this_process(monkeypatch):
    """On a busy machine `auto` starts workers for toy envs, which takes longer than these runs do."""
    monkeypatch.setattr(choice, "WORTH_WORKERS_S", math.inf)
