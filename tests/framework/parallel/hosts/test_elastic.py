"""`--elastic` and `ditask join`, on loopback."""

import os
import re
import signal
import zipfile
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path

import pytest

from ding_like.errors import UsageError
from ding_like.framework.parallel.hosts import shipping
from ding_like.framework.parallel.launch.settings import Launch
from tests.support import DITASK, ditask, read_json, read_metrics, short, started, write_config

GATED = """
import os, time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv

from ding_like.framework import Role, tag


class Env(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.gravity = float(Path(__file__).with_name("gravity.txt").read_text())


@tag(Role.LEARNER)
def dawdle(ctx):
    if Path(os.environ["SLOW_WHILE"]).exists():
        time.sleep(0.2)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    Path("project").mkdir()
    Path("elsewhere").mkdir()
    Path("project/own.py").write_text(GATED)
    Path("project/gravity.txt").write_text("5")
    monkeypatch.setenv("SLOW_WHILE", str(tmp_path / "slow"))


def flags(algo="ppo", **changes):
    config = short(algo, max_env_step=128 * 300, env={"id": "own:Env"}, use=["own:dawdle"], **changes)
    config["eval"] |= {"every": 10_000, "max_episode_steps": 20}
    return "train", "--package=project", "--config", write_config(config)


def says(process, text):
    seen = []
    for line in process.stderr:
        if found := re.search(text, line):
            return found
        seen.append(line)
    raise AssertionError(f"it never said {text!r}, but:\n{''.join(seen)}")


@contextmanager
def elastic_run(*given):
    Path("slow").touch()
    with started(DITASK, *given, "--elastic", "--run-dir=run") as run, ExitStack() as guests:
        address = says(run, r"ditask join (\S+)")[1]

        def join(workers, **options):
            command = DITASK, "join", address, f"--parallel-workers={workers}"
            return guests.enter_context(started(*command, cwd="elsewhere", **options))

        yield run, join


def finish(*processes):
    Path("slow").unlink()
    for process in processes:
        errors = process.communicate(timeout=100)[1]
        assert process.returncode == 0, errors


def assert_same_as_alone(*given):
    ditask(*given, "--run-dir=alone")
    assert read_json("run/summary.json")["weights_sha256"] == read_json("alone/summary.json")["weights_sha256"]
    rows = [[row | {"wall_s": 0} for row in read_metrics(name) if "resumed" not in row] for name in ("run", "alone")]
    assert rows[0] == rows[1]


def guest_pids():
    return [node["pid"] for node in read_json("run/nodes.json")[1:] if node["roles"] == ["collector"]]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_guests_get_the_code_come_and_go_and_change_nothing():
    given = flags(collect={"max_policy_lag": 1}, learn={"epochs": 1, "batch_size": 128})
    with elastic_run(*given) as (run, join):
        first = join(2)
        says(run, "goes on with 3 collectors")
        os.kill(guest_pids()[0], signal.SIGKILL)
        says(run, "goes on with 2 collectors")
        second = join(1)
        says(run, "goes on with 3 collectors")
        first.send_signal(signal.SIGINT)
        says(run, "goes on with 2 collectors")
        first.communicate(timeout=30)
        finish(run, second)
    assert first.returncode == 130
    assert "The collector's envs 4 to 7" in Path("run/logs/node-3.log").read_text()
    assert list(Path("elsewhere").iterdir()) == []
    assert_same_as_alone(*given)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_guest_outlasts_a_restart_and_a_replaced_collector_and_a_frozen_guest_is_dropped():
    given = flags("dqn", replay={"nstep": 3}, checkpoint={"every": 640})
    with elastic_run(*given, "--parallel-workers=2", "--auto-recover", "--heartbeat-timeout=5") as (run, join):
        guest = join(1)
        says(run, "goes on with 2 collectors")
        os.kill(read_json("run/nodes.json")[1]["pid"], signal.SIGKILL)
        says(run, r"\[node 1\] The collector's envs 0 to 3")
        os.kill(read_json("run/nodes.json")[0]["pid"], signal.SIGKILL)
        says(run, "goes on with 2 collectors")
        os.killpg(guest.pid, signal.SIGSTOP)
        says(run, "goes on with 1 collector")
        os.killpg(guest.pid, signal.SIGCONT)
        guest.communicate(timeout=30)
        finish(run)
    assert guest.returncode == 1
    assert_same_as_alone(*given)


@pytest.mark.slow
def test_a_guest_with_another_token_or_version_is_refused_by_name_and_the_run_goes_on(tmp_path):
    (other := tmp_path / "other/torch-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: torch\nVersion: 0.1\n")
    path = os.pathsep.join([str(other.parent), os.environ.get("PYTHONPATH", "")])
    with elastic_run(*flags()) as (run, join):
        assert "another token" in join(1, env={"DITASK_TOKEN": "other"}).communicate(timeout=60)[1]
        assert re.search(
            r"torch \S+, and the joining host 0.1", join(1, env={"PYTHONPATH": path}).communicate(timeout=60)[1]
        )
        says(run, r"\d steps")
        run.terminate()
        run.communicate(timeout=60)
    assert read_json("run/summary.json")["status"] == "interrupted"


def test_the_first_port_is_for_guests():
    launch = Launch(2, elastic=True, ports=5000)
    assert [launch.guest_port, launch.listen_address(1, Path())] == [5000, "tcp://127.0.0.1:5002"]
    with pytest.raises(UsageError, match="or 3 different ones"):
        Launch(2, elastic=True, ports=[5000, 5001])


@pytest.mark.parametrize(
    ("most", "names"),
    [(100, ["data/a.csv", "gravity.txt", "own.py", "pkg/__init__.py"]), (3, ["own.py", "pkg/__init__.py"])],
)
def test_the_package_leaves_out_runs_environments_and_hidden_files(most, names, monkeypatch):
    others = ["runs/a", "old/metrics.jsonl", "venv/pyvenv.cfg", ".env", ".git/config", "ding_like/__init__.py"]
    for name in ["data/a.csv", "pkg/__init__.py", *others]:
        Path("project", name).parent.mkdir(exist_ok=True)
        Path("project", name).touch()
    monkeypatch.setattr(shipping, "MOST_FILES", most)
    assert sorted(zipfile.ZipFile(BytesIO(shipping.pack_package(Path("project")))).namelist()) == names
