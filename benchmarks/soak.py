"""Repeated launches on loopback: plain ones, ones with random kills and pauses, and one long run.

Every launch must end in time, with the right exit code, and leave nothing behind. Linux only.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ding_like.framework import task

DITASK = str(Path(sys.executable).with_name("ditask"))
CARTPOLE = ["train", "ppo", "--env=CartPole-v1", "--set=eval.stop_value=null", "--set=learn.epochs=2"]
ENDLESS = [*CARTPOLE, "--set=max_env_step=1e9"]
END_WITHIN_S = 5


def slow_readers():
    """Every node sends to every other, and reads at a pace of its own."""
    me, size, got = task.router.node_id, task.router.size, []

    def read(sender, number, payload):
        time.sleep(random.random() * 0.002 * me)
        got.append((sender, number, len(payload)))

    with task.start():
        task.on("data", read)
        for number in range(200):
            task.emit("data", me, number, bytes(number * 3000), only_remote=True)
        task.emit("sent", only_remote=True)
        for _ in range(size - 1):
            task.wait_for("sent")
    expected = [(sender, number, number * 3000) for sender in range(size) if sender != me for number in range(200)]
    assert sorted(got, key=lambda entry: entry[0]) == expected


class Run:
    def __init__(self, flags, folder):
        self.flags, self.folder, self.mark = flags, folder, uuid.uuid4().hex
        (folder / "tmp").mkdir()
        env = {**os.environ, "TMPDIR": str(folder / "tmp"), "DITASK_TOKEN": self.mark}
        with (folder / "console").open("w") as console:
            command = [DITASK, *flags, "--parallel-workers=4", f"--run-dir={folder / 'run'}"]
            self.launcher = subprocess.Popen(command, env=env, stderr=console, start_new_session=True)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("DITASK_TOKEN") == self.mark:
                    found.append(process)
        return found

    def nodes(self):
        """Those that exist so far."""
        family = {process.pid: process for process in self.family()}
        with suppress(psutil.Error):
            servers = {pid for pid, process in family.items() if process.ppid() == self.launcher.pid}
            return [process for process in family.values() if process.ppid() in servers]
        return []

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            self.require(time.monotonic() < deadline and self.launcher.poll() is None, "it did not get going")
            time.sleep(0.01)

    def training(self):
        return (metrics := self.folder / "run" / "metrics.jsonl").exists() and metrics.stat().st_size > 0

    def expect_end(self, codes, within_s):
        """The seconds until the last process was gone."""
        began = time.monotonic()
        while self.launcher.poll() is None or self.family():
            self.require(time.monotonic() - began < within_s, f"it was still there after {within_s} s")
            time.sleep(0.02)
        self.require(self.launcher.returncode in codes, f"it exited with {self.launcher.returncode}")
        self.require(not list((self.folder / "tmp").iterdir()), "it left files")
        return time.monotonic() - began

    def require(self, holds, problem):
        if not holds:
            raise AssertionError(f"{problem}: {' '.join(self.flags)}\n{(self.folder / 'console').read_text()}")


@contextmanager
def launched(rng, flags):
    layout = [f"--topology={rng.choice(['mesh', 'star'])}", f"--protocol={rng.choice(['ipc', 'tcp'])}"]
    with tempfile.TemporaryDirectory() as folder:
        run = Run([*flags, *layout], Path(folder))
        try:
            yield run
        finally:
            for process in run.family():
                process.kill()


def plain(seed):
    with launched(random.Random(seed), [*CARTPOLE, "--set=max_env_step=512", "--set=eval.episodes=1"]) as run:
        run.expect_end({0}, 120)
        return json.loads((run.folder / "run" / "summary.json").read_text())["weights_sha256"]


def fault(seed):
    rng = random.Random(seed)
    kind = rng.choice(["signal"] * 6 + ["pause", "freeze", "slow readers"])
    if kind == "slow readers":
        with launched(rng, [f"--package={Path(__file__).parent}", "--main=soak.slow_readers"]) as run:
            run.expect_end({0}, 120)
        return kind, 0
    with launched(rng, [*ENDLESS, "--heartbeat-timeout=2"]) as run:
        early, at_launcher = kind == "signal" and rng.random() < 0.5, kind == "signal" and rng.random() < 0.5
        run.wait_until(run.training if not early else (lambda: True) if at_launcher else run.nodes)
        time.sleep(rng.uniform(0.1, 3) if early and at_launcher else rng.uniform(0, 0.2))
        victim = psutil.Process(run.launcher.pid) if at_launcher else rng.choice(run.nodes())
        if kind == "freeze":
            victim.suspend()
            run.expect_end({1}, 2 + END_WITHIN_S)
            return kind, 0
        if kind == "pause":
            victim.suspend()
            time.sleep(rng.uniform(0, 1))
            victim.resume()
            run.launcher.terminate()
            return kind, run.expect_end({143}, END_WITHIN_S)
        signum = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
        victim.send_signal(signum)
        if signum in (signal.SIGINT, signal.SIGTERM):
            codes = {128 + signum, -signum} if at_launcher else {128 + signum}
        else:
            codes = {-signum} if at_launcher else {1}
        name = f"{signum.name} to {'the launcher' if at_launcher else 'a node'}, {'starting' if early else 'training'}"
        run.flags.append(f"({name}, seed {seed})")
        return name, run.expect_end(codes, END_WITHIN_S)


def long_run(minutes):
    with launched(random.Random(0), [*ENDLESS, "--set=collect.max_policy_lag=1"]) as run:
        run.wait_until(run.training)
        samples = []
        for _ in range(10):
            time.sleep(minutes * 6)
            family = run.family()
            # Anonymous memory: the share of mapped libraries shifts as other processes come and go.
            memory = sum(process.memory_info().rss - process.memory_info().shared for process in family) / 1e6
            samples.append((round(memory, 1), sum(process.num_fds() for process in family)))
        run.launcher.terminate()
        run.expect_end({143}, END_WITHIN_S)
        print(f"{minutes:g} minutes, as (MB, descriptors): {samples}", flush=True)
        (first_mb, first_fds), (last_mb, last_fds) = samples[0], samples[-1]
        run.require(last_mb < 1.02 * first_mb and last_fds <= first_fds + 2, "it grew")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=200)
    parser.add_argument("--faults", type=int, default=80)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    shared_before = set(Path("/dev/shm").iterdir())
    slowest = {}
    for name, seconds in map(fault, range(flags.seed, flags.seed + flags.faults)):
        slowest[name] = max(slowest.get(name, 0), seconds)
    for name, seconds in sorted(slowest.items()):
        print(f"{name}: {f'over within {seconds:.1f} s' if seconds else 'as expected'}", flush=True)
    with ThreadPoolExecutor(2) as two_at_a_time:
        hashes = set(two_at_a_time.map(plain, range(flags.launches)))
    print(f"{flags.launches} launches gave {len(hashes)} set(s) of weights", flush=True)
    if flags.minutes:
        long_run(flags.minutes)
    if len(hashes) > 1 or set(Path("/dev/shm").iterdir()) - shared_before:
        sys.exit("the weights differed, or shared memory was left")


if __name__ == "__main__":
    main()
