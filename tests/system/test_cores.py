"""A node's share of the cores."""

import os
import socket
from pathlib import Path

import pytest

from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.runtime.cores import own_cores, share_of_cores
from ding_like.system import cgroups
from tests.framework.parallel.launch.test_recovery import ENDS, first_time


def node(host, affinity, **quotas):
    return {"host": host, "cores": list(affinity), "quotas": quotas}


@pytest.mark.parametrize(
    ("own", "others", "due"),
    [
        pytest.param(node("a", range(8)), [node("a", range(8, 16)), node("b", range(8))], 8, id="srun -c8"),
        pytest.param(node("a", range(9)), [node("a", range(9))] * 2, 3, id="one launcher"),
        pytest.param(node("a", range(8)), [node("a", range(4, 12))], 6, id="half overlap"),
        pytest.param(node("a", range(2)), [node("a", range(2))] * 5, 1, id="too few cores"),
        pytest.param(node("a", range(64), pod=8.0), [node("a", range(64), pod=8.0)], 4, id="one container"),
        pytest.param(node("a", range(64), one=8.0), [node("a", range(64), two=8.0)], 8, id="two containers"),
        pytest.param(node("a", range(8), job=6.0), [node("a", range(8, 16), job=6.0)], 3, id="a job's quota"),
    ],
)
def test_cores_and_quotas_are_divided_among_the_nodes_that_have_them(own, others, due):
    assert share_of_cores(own, others) == due


V2, V1 = "/ {}/cg rw - cgroup2 cgroup2 rw", "/docker/x {}/cg rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
V1_PERIOD = {"cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("mount", "group", "files", "due"),
    [
        (V2, "0::/", {"cpu.max": "400000 100000\n"}, 4),
        (V2, "0::/", {"cpu.max": "50000 100000\n"}, 1),
        (V2, "0::/", {"cpu.max": "max 100000\n"}, 16),
        (V2, "0::/", {"cpu.max": "6400000 100000\n"}, 16),
        (V2, "0::/job/a/b", {"job/cpu.max": "175000 50000\n", "job/a/b/cpu.max": "800000 100000\n"}, 3),
        (V2, "0::/job", {"job/cpu.max": "max 100000\n", "other/cpu.max": "100000 100000\n"}, 16),
        (V1, "4:memory:/y\n3:cpu,cpuacct:/docker/x", {"cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, 2),
        (V1, "3:cpu,cpuacct:/docker/x", {"cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 16),
    ],
)
def test_outside_a_task_it_is_the_affinity_capped_by_the_lowest_quota(mount, group, files, due, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    Path("cgroup").write_text(group + "\n")
    Path("mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {mount.format(tmp_path)}\n")
    for name, text in files.items():
        Path("cg", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cg", name).write_text(text)
    assert own_cores() == due


def cores_by_role():
    """What the collectors and the evaluators find in each of three iterations. Node 2 is lost in the second."""
    seen = []

    def collect(ctx):
        if task.router.node_id == 2 and ctx.total_step == 1 and first_time("lost"):
            ENDS["kill"]()
        ctx.collectors = own_cores()

    with task.start():
        task.field("collectors", merge="list").field("evaluators", merge="list")
        task.use(tag(Role.COLLECTOR, writes=["collectors"])(collect))
        task.use(tag(Role.EVALUATOR, writes=["evaluators"])(lambda ctx: setattr(ctx, "evaluators", own_cores())))
        reads = ["collectors", "evaluators"]
        task.use(tag(Role.LEARNER, reads=reads)(lambda ctx: seen.append((ctx.collectors, ctx.evaluators))))
        task.run(3)
    return seen


def test_one_process_has_all_its_cores_in_every_role():
    assert cores_by_role() == [([own_cores()], [own_cores()])] * 3


@pytest.mark.usefixtures("light_nodes")
def test_nodes_of_one_role_and_host_share_their_cores_and_so_does_a_replacement():
    def main():
        host = "b" if task.router.node_id == 1 else "a"
        socket.gethostname, os.sched_getaffinity, cgroups._PROC = lambda: host, lambda pid: set(range(12)), Path("none")
        return cores_by_role()

    runner = Parallel.runner(3, roles="learner+collector,collector,collector+evaluator", auto_recover=True)
    assert runner(main)[0] == [([6, 12, 6], [12])] * 3
    assert Path("lost").exists()
