"""Launchers on hosts that share no file system."""

import signal
import time
from contextlib import ExitStack, contextmanager

import pytest

from ding_like.run import read_checkpoint
from tests.cluster.hosts import finish, sh
from tests.support import read_json, read_metrics, short, until

FIRST = ["--parallel-workers=2", "--world-size=4", "--ports=50515", "--run-dir=run"]
SECOND = ["--parallel-workers=2", "--world-size=4", "--node-ids=2", "--ports=50517", "--topology=alone"]
ENDLESS = short("ppo", max_env_step=10**9)


@contextmanager
def launched(hosts, config, *both, first=(), second=(), address=None):
    n1, n2, _ = hosts
    given = [] if config is None else ["--config=short.json"]
    for host in hosts:
        host.put("short.json", config or {})
    attach = f"--attach-to=tcp://{n1.address}:50515,tcp://{n1.address}:50516"
    with (
        n2.ditask("train", *given, *SECOND, attach, f"--address={address or n2.address}", *both, *second) as joining,
        n1.ditask("train", *given, *FIRST, f"--address={address or n1.address}", *both, *first) as leading,
    ):
        yield leading, joining


@pytest.mark.parametrize(("algo", "address"), [("ppo", None), ("dqn", "0.0.0.0")])
def test_two_hosts_give_the_weights_of_one_process_and_one_run_folder(hosts, alone, algo, address):
    with launched(hosts, short(algo), "--roles=learner,collector,evaluator,collector", address=address) as both:
        finish(*both)
    run = hosts[0].disk / "run"
    assert read_json(run / "summary.json")["weights_sha256"] == alone(algo)
    assert [node["host"] for node in read_json(run / "nodes.json")] == ["n1", "n1", "n2", "n2"]
    best = max(row["eval/return"] for row in read_metrics(run, "eval/return"))
    assert read_checkpoint(run / "ckpt" / "best.safetensors")["eval_return"] == best
    log = (run / "logs" / "node-3.log").read_text()
    assert "on n2" in log
    assert "main returned" in log
    assert read_json(run / "status" / "node-3.json")["ended"]
    assert [entry.name for entry in hosts[1].disk.iterdir()] == ["short.json"]


def test_a_host_with_several_interfaces_advertises_another_address_than_it_binds(hosts, alone):
    n1, n2, _ = hosts
    n2.run("ip", "addr", "add", "10.77.0.112/24", "dev", "eth0")
    try:
        with launched(hosts, short("ppo"), second=["--address=0.0.0.0", "--advertise=10.77.0.112"]) as both:
            finish(*both)
    finally:
        n2.run("ip", "addr", "del", "10.77.0.112/24", "dev", "eth0")
    assert "listening on tcp://10.77.0.112:50517" in (n1.disk / "run" / "logs" / "node-2.log").read_text()
    assert read_json(n1.disk / "run" / "summary.json")["weights_sha256"] == alone("ppo")


def test_a_launcher_that_listens_on_loopback_is_told_its_address(hosts):
    with launched(hosts, short("ppo"), second=["--address=127.0.0.1"]) as both:
        for error in finish(*both, code=1):
            assert f"Give its launcher --address {hosts[1].address}" in error


def test_another_config_is_refused(hosts):
    with launched(hosts, short("ppo"), second=["--seed=7"]) as both:
        for error in finish(*both, code=2):
            assert "seed: 7" in error


def test_a_cut_of_two_seconds_loses_nothing(hosts, alone):
    with launched(hosts, short("ppo", max_env_step=40_000)) as both:
        hosts[0].wait_for_step(1000)
        with hosts[1].cut_off():
            time.sleep(2)  # the fault under test
            assert not (hosts[0].disk / "run" / "summary.json").exists()
        finish(*both)
    assert read_json(hosts[0].disk / "run" / "summary.json")["weights_sha256"] == alone("ppo", max_env_step=40_000)


def test_a_lasting_cut_ends_the_run_on_both_sides_naming_the_peer(hosts):
    n1, n2, _ = hosts
    with launched(hosts, ENDLESS, "--heartbeat-timeout=4") as both:
        n1.wait_for_step(1000)
        with n2.cut_off():
            first, second = finish(*both, code=1)
    assert f"(collector) on {n2.address} is lost with its launcher: it has been silent for 4 s" in first
    assert f"the first launcher, at tcp://{n1.address}:5051" in second
    assert read_json(n1.disk / "run" / "summary.json")["status"] == "failed"


def test_a_cut_between_two_nodes_whose_launchers_still_talk_ends_the_run(hosts):
    n1, n2, n3 = hosts
    common = [
        "train",
        "--config=short.json",
        "--roles=evaluator,learner,collector",
        "--world-size=3",
        "--heartbeat-timeout=3",
    ]
    with ExitStack() as stack:
        launchers = []
        for node, host in enumerate(hosts):
            host.put("short.json", ENDLESS)
            place = f"--attach-to=tcp://{n1.address}:50515" if node else "--ports=50515"
            flags = [*common, place, f"--address={host.address}", f"--node-ids={node}", "--run-dir=run"]
            launchers.append(stack.enter_context(host.ditask(*flags)))
        n2.wait_for_step(1000)
        isolated = "bridge link set dev n2 isolated {0}; bridge link set dev n3 isolated {0}"
        sh(isolated.format("on"))
        stack.callback(sh, isolated.format("off"))
        for error in finish(*launchers, code=1):
            assert any(f"lost its link to node {node} at tcp://{hosts[node].address}" in error for node in (1, 2))
    assert not (n3.disk / "run").exists()


def test_an_interrupt_of_either_launcher_saves_and_the_run_resumes(hosts):
    run = hosts[0].disk / "run"
    with launched(hosts, ENDLESS) as (first, second):
        hosts[0].wait_for_step(1000)
        until(lambda: (run / "status" / "node-3.json").exists())
        second.send_signal(signal.SIGTERM)
        finish(first, second, code=143)
    step = read_checkpoint(run / "ckpt" / "latest.safetensors")["env_step"]
    assert read_json(run / "summary.json")["status"] == "interrupted"
    with launched(hosts, ENDLESS, second=["--resume"]) as both:
        assert "has --resume, and the first does not" in finish(*both, code=1)[1]
    with launched(hosts, None, "--resume", f"--set=max_env_step={step + 256}") as both:
        finish(*both)
    assert [row["env_step"] for row in read_metrics(run, "resumed")] == [step]
    assert read_json(run / "summary.json")["env_step"] == step + 256


def test_learners_on_two_hosts_give_the_weights_of_two_on_one(hosts):
    n1 = hosts[0]
    with launched(hosts, short("ppo"), "--roles=learner,collector,learner,evaluator", address="0.0.0.0") as both:
        finish(*both)
    with n1.ditask("train", "--config=short.json", "--roles=learner*2,collector+evaluator", "--run-dir=here") as here:
        finish(here)
    spread, together = (read_json(n1.disk / name / "summary.json")["weights_sha256"] for name in ("run", "here"))
    assert spread == together


@pytest.mark.parametrize("indexed", [False, True])
def test_pods_find_each_other(hosts, alone, indexed):
    with ExitStack() as stack:
        pods = []
        for rank, host in enumerate(hosts[:2]):
            host.put("short.json", short("dqn"))
            flags = ["train", "--config=short.json", "--platform=k8s", "--parallel-workers=2", "--run-dir=run"]
            variables = {"DI_NODES": "n1,n2", "DI_RANK": str(rank)}
            if indexed:
                variables, flags = {"JOB_COMPLETION_INDEX": str(rank)}, [*flags, "--world-size=4"]
                host.run("hostname", f"job-{rank}")
                stack.callback(host.run, "hostname", host.name)
            pods.append(stack.enter_context(host.ditask(*flags, env=variables)))
        finish(*pods)
    assert read_json(hosts[0].disk / "run" / "summary.json")["weights_sha256"] == alone("dqn")
