"""Hosts as namespaces, each with its own address, name and /mnt, on one bridge."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import DITASK, started, until

ADDRESSES = {"hub": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.0.13"}
DAWDLE = """
import os, time

from ding_like.framework import tag


@tag("learner")
def dawdle(ctx):
    time.sleep(0 if os.path.exists("/mnt/hurry") else 0.3)
"""
"""A middleware that keeps a run from ending before the test has made the file `hurry`."""


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def build_network(folder):
    names = {"127.0.0.1": "localhost", **{address: name for name, address in ADDRESSES.items()}}
    # As Kubernetes names the pods of an Indexed Job.
    pods = [f"{ADDRESSES[f'n{index + 1}']} job-{index}.job.default.svc.cluster.local job-{index}" for index in (0, 1)]
    (folder / "hosts").write_text("\n".join([*map(" ".join, names.items()), *pods, ""]))
    sh(
        f"hostname hub; mount --bind {folder}/hosts /etc/hosts; mount -t tmpfs tmpfs /run; ip link set lo up;"
        f"ip link add bridge0 type bridge; ip addr add {ADDRESSES['hub']}/24 dev bridge0; ip link set bridge0 up"
    )


class Host:
    def __init__(self, name, folder):
        self.name, self.address, self.disk = name, ADDRESSES[name], folder / name
        self.disk.mkdir()
        script = f"hostname {name}; mount --bind {self.disk} /mnt; ip link set lo up; echo; exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        sh(f"ip link add {name} master bridge0 up type veth peer name eth0 netns {self._holder.pid}")
        self.run("sh", "-ec", f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up")

    def command(self, *command):
        return [
            "nsenter",
            f"--target={self._holder.pid}",
            "--net",
            "--uts",
            "--mount",
            "--wdns=/mnt",
            *map(str, command),
        ]

    def run(self, *command):
        return subprocess.run(self.command(*command), check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout

    @contextmanager
    def ditask(self, *flags, env=None):
        with started(*self.command(DITASK, *flags), env=env) as process:
            try:
                yield process
            except (AssertionError, subprocess.TimeoutExpired) as error:
                if process.poll() is None:
                    process.terminate()
                if not process.stderr.closed:
                    error.add_note(f"{self.name} said:\n{process.communicate(timeout=20)[1]}")
                raise

    @contextmanager
    def daemon(self, *command, env=None):
        """In a process namespace of its own, so that killing the process kills all that it has started."""
        apart = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", '"$@"; exit', "bash"]
        command = self.command(*apart, *command)
        with (self.disk.parent / f"{self.name}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    @contextmanager
    def cut_off(self):
        """Its packets vanish, and nothing tells it so."""
        sh(f"ip link set {self.name} nomaster")
        try:
            yield
        finally:
            sh(f"ip link set {self.name} master bridge0")

    def put(self, name, content):
        (self.disk / name).parent.mkdir(parents=True, exist_ok=True)
        (self.disk / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def wait_for_step(self, step, run_dir="run"):
        def reached():
            rows = file.read_text().split("\n")[:-1] if file.exists() else []
            return rows and json.loads(rows[-1])["env_step"] >= step

        file = Path(self.disk, run_dir, "metrics.jsonl")
        until(reached)

    def close(self):
        self._holder.communicate()


def finish(*launchers, code=0):
    """Each one's standard error."""
    errors = [launcher.communicate(timeout=80)[1] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [code] * len(launchers), "\n----\n".join(errors)
    return errors
