"""`--platform ray`, on a cluster of n1, n2 and at times n3."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import DAWDLE, finish
from tests.support import EXAMPLES, read_json, read_metrics, short, until

RAY = Path(sys.executable).with_name("ray")
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
QUICK = '--system-config={"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}'
ADDRESS = {"RAY_ADDRESS": "10.77.0.11:6379", **TOKEN}


@contextmanager
def ray_node(host, *flags):
    home = host.disk.parent / f"ray-{host.name}"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # with it Ray asks no cloud for metadata
    (log := host.disk.parent / f"{host.name}.log").write_text("")
    command = [RAY, "start", "--block", f"--node-ip-address={host.address}", "--object-store-memory=100000000", *flags]
    env = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1", **TOKEN}
    env["CUDA_VISIBLE_DEVICES"] = "0,1" if "--num-gpus=2" in flags else ""
    with host.daemon(*command, env=env) as process:
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process


def worker(host, *flags):
    return ray_node(host, f"--address={ADDRESS['RAY_ADDRESS']}", "--num-cpus=2", *flags)


@pytest.fixture(scope="module")
def head(network):
    with ray_node(network[0], "--head", "--port=6379", "--num-cpus=2", "--include-dashboard=false", QUICK):
        yield network[0]


def on_ray(head, *flags):
    return head.ditask(*flags, "--platform=ray", "--run-dir=run", env=ADDRESS)


@pytest.fixture(scope="class")
def second(head, network):
    with worker(network[1], '--resources={"simulator": 2}'):
        yield


@pytest.mark.usefixtures("second")
class TestTwoNodes:
    @pytest.mark.parametrize("algo", ["ppo", "dqn"])
    def test_it_gives_the_weights_of_one_process(self, head, hosts, alone, algo):
        head.put("short.json", short(algo))
        head.put("ding_like/__init__.py", "raise ImportError('a clone must not be shipped')")
        with on_ray(head, "train", "--config=short.json", "--parallel-workers=4") as launcher:
            (console,) = finish(launcher)
        assert read_json(head.disk / "run" / "summary.json")["weights_sha256"] == alone(algo)
        placed = [node["host"] for node in read_json(head.disk / "run" / "nodes.json")]
        assert (placed[0], sorted(placed)) == ("n1", ["n1", "n1", "n2", "n2"])
        assert "[node 3] The collector's envs 4 to 7" in console
        assert "The run is in /mnt/run" in console
        assert all(
            "main returned" in (head.disk / "run" / "logs" / f"node-{node}.log").read_text() for node in range(4)
        )

    @pytest.mark.parametrize("package", ["own", "own.zip"])
    def test_the_package_is_shipped_and_a_role_goes_where_its_resources_are(self, head, hosts, package):
        head.put(
            "own/mine.py", (EXAMPLES / "ppo.py").read_text() + "\nprint('imported on', __import__('os').uname()[1])\n"
        )
        shutil.make_archive(head.disk / "own", "zip", head.disk / "own")
        spec = '--platform-spec={"resources": {"collector": {"cpu": 0.5, "simulator": 1}}}'
        flags = ["--package", package, "--main=mine.main", "--parallel-workers=2", "--set=max_env_step=512", spec]
        with on_ray(head, *flags) as launcher:
            stdout, stderr = launcher.communicate(timeout=100)
        assert launcher.returncode == 0, stderr
        assert sorted(stdout.splitlines()) == ["imported on n1", "imported on n2"]

    def test_an_interrupt_saves_and_the_run_resumes(self, head, hosts):
        head.put("short.json", short("dqn", max_env_step=10**9))
        with on_ray(head, "train", "--config=short.json", "--parallel-workers=3") as launcher:
            head.wait_for_step(1000)
            launcher.send_signal(signal.SIGINT)
            finish(launcher, code=130)
        step = read_json(head.disk / "run" / "summary.json")["env_step"]
        with on_ray(head, "train", "--resume", f"--set=max_env_step={step + 64}", "--parallel-workers=2") as launcher:
            finish(launcher)
        assert [row["env_step"] for row in read_metrics(head.disk / "run", "resumed")] == [step]

    def test_a_sweep_spreads_its_runs_over_a_shared_folder(self, head, hosts, alone, tmp_path):
        head.put("short.json", short("ppo"))
        flags = ["sweep", "--config=short.json", "--seeds=4", "--platform=ray"]
        flags.append('--platform-spec={"resources": {"learner": {"CPU": 2}}}')
        with head.ditask(*flags, f"--sweep-dir={tmp_path}/sweep", env=ADDRESS) as launcher:
            finish(launcher)
        assert read_json(tmp_path / "sweep/seed-0/summary.json")["weights_sha256"] == alone("ppo")
        assert {read_json(it)[0]["host"] for it in tmp_path.glob("sweep/*/nodes.json")} == {"n1", "n2"}
        with head.ditask(*flags, env=ADDRESS) as launcher:
            assert "the host n2 does not see /mnt/runs/sweep" in finish(launcher, code=2)[0]

    def test_a_node_without_room_is_named_with_what_it_asks_for(self, head, hosts):
        flags = [
            "--parallel-workers=2",
            "--start-timeout=12",
            '--platform-spec={"resources": {"collector": {"GPU": 1}}}',
        ]
        with on_ray(head, "train", "ppo", "--env=CartPole-v1", *flags) as launcher:
            assert "node 1, which asks Ray for 1 CPU, 1 GPU, did not start" in finish(launcher, code=1)[0]


def stop_raylet(daemon):
    (raylet,) = (it for it in psutil.Process(daemon.pid).children(recursive=True) if it.name() == "raylet")
    raylet.terminate()


def lose_n2(head, hosts, end, *flags):
    """Both collectors run there, and then on n3. It counts as one retry."""
    _, n2, n3 = hosts
    spec = '--platform-spec={"resources": {"collector": {"simulator": 1}}}'
    flags = ["--parallel-workers=4", "--auto-recover", "--max-retries=1", spec, *flags]
    simulators = '--resources={"simulator": 2}'
    with worker(n2, simulators) as doomed, on_ray(head, "train", "ppo", "--env=CartPole-v1", *flags) as launcher:
        head.wait_for_step(256)
        end(doomed)
        with worker(n3, simulators):
            (console,) = finish(launcher)
    nodes = read_json(head.disk / "run" / "nodes.json")
    assert [(node["host"], node["restarts"]) for node in nodes] == [("n1", 0), ("n1", 0), ("n3", 1), ("n3", 1)], console
    assert not read_metrics(head.disk / "run", "resumed")
    return read_json(head.disk / "run" / "summary.json")


@pytest.mark.parametrize("end", [subprocess.Popen.kill, stop_raylet])
def test_the_collectors_of_a_lost_ray_node_start_again_elsewhere_and_the_run_ends_solved(head, hosts, end):
    assert lose_n2(head, hosts, end, "--set=eval.every=30000")["eval_return"] >= 475


def test_so_they_do_when_the_host_falls_silent_while_large_tickets_are_on_their_way(head, hosts):
    settings = [
        "model.hidden=[1024,1024]",
        "collect.max_policy_lag=4",
        "learn.epochs=1",
        "max_env_step=4096",
        "eval.every=null",
    ]
    with ExitStack() as stack:
        flags = ["--heartbeat-timeout=5", *(f"--set={setting}" for setting in settings)]
        summary = lose_n2(head, hosts, lambda _: stack.enter_context(hosts[1].cut_off()), *flags)
    assert summary["env_step"] == 4096


def test_a_cluster_that_does_not_answer_is_named(hosts):
    flags = ["train", "ppo", "--env=CartPole-v1", "--platform=ray", "--start-timeout=2"]
    with hosts[2].ditask(*flags, env={"RAY_ADDRESS": f"{hosts[2].address}:6379"}) as launcher:
        assert f"cannot start on the Ray cluster at {hosts[2].address}:6379" in finish(launcher, code=1)[0]


SHOW_GPUS = """
import os
from ding_like.framework import task

def main():
    print("sees", task.router.node_id, repr(os.environ.get("CUDA_VISIBLE_DEVICES")), os.uname()[1])
"""
NO_GPU = '{"resources": {"learner": {"GPU": 0}}}'
HOLD_THE_HEAD = """
import sys, ray

ray.init()
held = ray.util.placement_group([{"CPU": 2, "node:__internal_head__": 0.01}])
ray.get(held.ready())
print("held", flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="class")
def second_with_gpus(head, network):
    """Ray takes the count on trust. These tests come last, since it lists a dead host's GPUs for a while."""
    with worker(network[1], "--num-gpus=2"):
        yield


@pytest.mark.usefixtures("second_with_gpus")
class TestPlacement:
    @pytest.mark.parametrize(("flags", "learners"), [([], "'0'"), (["--platform-spec", NO_GPU], "''")])
    def test_a_node_sees_only_the_gpus_that_it_has_reserved(self, head, hosts, flags, learners):
        head.put("own/mine.py", SHOW_GPUS)
        with on_ray(head, "--package=own", "--main=mine.main", "--parallel-workers=4", *flags) as launcher:
            stdout, stderr = launcher.communicate(timeout=100)
        assert launcher.returncode == 0, stderr
        seen = [line.split()[1:] for line in sorted(stdout.splitlines()) if line.startswith("sees ")]
        assert [gpus.replace("1", "0") for _, gpus, _ in seen] == [learners, "''", "''", "''"]
        assert sorted(host for *_, host in seen) == ["n1", "n1", "n2", "n2"]

    def test_the_learner_goes_elsewhere_if_this_host_is_busy(self, head, hosts, alone):
        head.put("short.json", short("ppo", learn={"device": "cpu"}))
        command, env = head.command(sys.executable, "-c", HOLD_THE_HEAD), {**os.environ, **ADDRESS}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
            assert "held\n" in holder.stdout
            with on_ray(head, "train", "--config=short.json", "--parallel-workers=2") as launcher:
                (console,) = finish(launcher)
        assert f"the run folder is on {hosts[1].address}" in console
        assert read_json(hosts[1].disk / "run" / "summary.json")["weights_sha256"] == alone("ppo")


def test_a_host_that_joins_the_cluster_adds_collectors_and_may_leave(head, hosts, alone):
    def placed():
        file = head.disk / "run/nodes.json"
        return [node["host"] for node in read_json(file)] if file.exists() else []

    head.put("slow.py", DAWDLE)
    head.put("short.json", short("ppo", max_env_step=51_200, use=["slow:dawdle"]))
    with on_ray(
        head, "train", "--config=short.json", "--parallel-workers=2", "--elastic", "--set=learn.device=cpu"
    ) as launcher:
        head.wait_for_step(256)
        with worker(hosts[2]):
            until(lambda: placed() == ["n1", "n1", "n3", "n3"])
        until(lambda: placed() == ["n1", "n1"])
        head.put("hurry", "")
        finish(launcher)
    assert read_json(head.disk / "run/summary.json")["weights_sha256"] == alone("ppo", max_env_step=51_200)
