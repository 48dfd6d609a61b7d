import os
import subprocess
import sys

import psutil
import pytest

from ding_like.system.core_spreading import spread_over_cores


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it needs two cores")
def test_one_of_two_processes_on_a_core_is_moved_and_not_pinned(monkeypatch):
    allowed, masks, set_affinity = os.sched_getaffinity(0), [], os.sched_setaffinity
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda _: min(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cores: (masks.append({*cores}), set_affinity(pid, cores)))
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        spread_over_cores([psutil.Process(), psutil.Process(child.pid)])
        assert os.sched_getaffinity(child.pid) == allowed
        child.communicate(b"\n")
    assert masks == [{sorted(allowed)[1]}, allowed]
