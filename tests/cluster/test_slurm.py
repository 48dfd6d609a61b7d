"""`--platform slurm`, with the controller on the hub and the nodes n1 and n2."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.cluster.hosts import finish, sh
from tests.support import DITASK, read_json, read_metrics, short, started, until

CONFIG = """
ClusterName=test
SlurmctldHost=hub
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 CPUs=3
NodeName=n2 CPUs=1
PartitionName=usual Nodes=n[1-2] Default=YES PriorityTier=1
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        log = stack.enter_context((folder / "log").open("w"))

        def serve(*command):
            process = stack.enter_context(subprocess.Popen(command, stderr=log))
            stack.callback(process.terminate)

        sh(f"mkdir -p /run/munge {folder}/state")
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", *files)
        until(lambda: not subprocess.run(["munge", "--no-input"], capture_output=True).returncode)
        serve("slurmctld", "-D")
        for host in network[:2]:
            stack.enter_context(host.daemon("slurmd", "-D"))
        until(lambda: sh("sinfo --noheader --partition=usual --format='%t %D' || true").strip() == "idle 2")
        yield


def srun(*flags):
    return started("srun", "--chdir=/mnt", *flags)


@pytest.mark.parametrize(("algo", "layout"), [("ppo", []), ("dqn", ["--distribution=cyclic"])])
def test_four_tasks_on_two_nodes_give_the_weights_of_one_process(hosts, alone, algo, layout):
    for host in hosts:
        host.put("short.json", short(algo))
    with srun("-N2", "-n4", *layout, DITASK, "train", "--config=short.json", "--platform=slurm") as job:
        finish(job)
    (run,) = (hosts[0].disk / "runs").iterdir()
    assert read_json(run / "summary.json")["weights_sha256"] == alone(algo)
    placed = [node["host"] for node in read_json(run / "nodes.json")]
    assert placed == (["n1", "n2", "n1", "n1"] if layout else ["n1", "n1", "n1", "n2"])


def test_a_task_that_never_comes_is_named_with_its_host(hosts):
    command = f"[ $SLURM_PROCID = 3 ] || exec {DITASK} train ppo --env=CartPole-v1 --platform=slurm --start-timeout=4"
    with srun("-N2", "-n4", "sh", "-c", command) as job:
        assert "Missing: node 3 on n2." in finish(job, code=1)[0]


def test_a_preempted_job_saves_and_goes_on_when_it_is_requeued(hosts, tmp_path):
    n1 = hosts[0]
    for host in hosts:
        host.put("short.json", short("dqn", max_env_step=10**9, checkpoint={"every": None}))
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\nsrun {DITASK} train --config=short.json --platform=slurm\n")
    job = sh(f"sbatch --parsable --requeue --open-mode=append --chdir=/mnt -N2 -n3 {tmp_path}/job.sh").strip()
    run = n1.disk / "runs" / f"slurm-{job}"
    n1.wait_for_step(1000, run)
    sh("srun --partition=urgent --chdir=/ -N2 true")
    saved = read_json(run / "summary.json")
    assert saved["status"] == "interrupted"
    n1.wait_for_step(saved["env_step"] + 1000, run)
    sh(f"scancel {job}")
    until(lambda: not sh("squeue --noheader"))
    assert [row["env_step"] for row in read_metrics(run, "resumed")] == [saved["env_step"]]
