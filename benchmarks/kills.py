"""Kills runs at random moments and resumes them, then kills each role under --auto-recover. Linux only."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DITASK = str(Path(sys.executable).with_name("ditask"))
CARTPOLE = ["--env=CartPole-v1", "--set=eval.stop_value=null", "--set=checkpoint.every=512", "--set=eval.episodes=2"]
RUNS = {
    "ppo": ["--set=max_env_step=20000", "--set=learn.epochs=4", "--set=env.normalize=true"],
    "dqn": ["--set=max_env_step=12000", "--set=learn.updates=16", "--set=replay.size=3000"],
}
KILLS_A_RUN = 5


@contextmanager
def started(run_dir, *flags):
    with tempfile.TemporaryFile("w+") as console:
        command = [DITASK, "train", *flags, f"--run-dir={run_dir}"]
        launcher = subprocess.Popen(command, stderr=console, start_new_session=True)
        try:
            yield launcher
        except BaseException:
            console.seek(0)
            print(*command, f"\n{console.read()}", file=sys.stderr)
            raise
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)
                launcher.wait()


def read(path):
    with suppress(FileNotFoundError):
        return json.loads(path.read_text())


def finish(run_dir, *flags):
    with started(run_dir, *flags) as launcher:
        assert launcher.wait(300) == 0
    return read(run_dir / "summary.json")


def wait_until(launcher, condition):
    """False if the run has finished first."""
    deadline = time.monotonic() + 120
    while not condition():
        if launcher.poll() is not None:
            assert launcher.returncode == 0
            return False
        assert time.monotonic() < deadline
        time.sleep(0.0002)
    return True


def kill_once(rng, run_dir, flags):
    """Where the kill landed, or None if it came too late."""
    before, aim = read(run_dir / "nodes.json"), rng.choice(["start", "training", "save", "save"])
    stale = {path: path.stat().st_mtime_ns for path in run_dir.glob("ckpt/**/.*.partial")}

    def is_saving():
        with suppress(FileNotFoundError):
            return any(stale.get(path) != path.stat().st_mtime_ns for path in run_dir.glob("ckpt/**/.*.partial"))

    with started(run_dir, *flags, f"--parallel-workers={rng.choice([1, 2, 4])}") as launcher:
        if aim == "start" and before:
            time.sleep(rng.uniform(0.5, 4))
        elif wait_until(launcher, lambda: read(run_dir / "nodes.json") != before):
            time.sleep(rng.uniform(0, 0.4))
            wait_until(launcher, lambda: aim != "save" or is_saving())
        if launcher.poll() is not None:
            assert launcher.returncode == 0
            return None
    return "in a save" if is_saving() else "in start-up" if read(run_dir / "nodes.json") == before else "in training"


def kills(count, rng, folder):
    wholes = {algo: finish(folder / algo, algo, *CARTPOLE, *flags) for algo, flags in RUNS.items()}
    landed = []
    while len(landed) < count:
        algo, run_dir = rng.choice(list(RUNS)), Path(tempfile.mkdtemp(dir=folder)) / "run"
        for kill in range(KILLS_A_RUN):
            if (where := kill_once(rng, run_dir, ["--resume"] if kill else [algo, *CARTPOLE, *RUNS[algo]])) is None:
                break
            landed.append(where)
        copy = shutil.copytree(run_dir, run_dir.with_name("copy"))
        ends = [finish(run_dir, "--resume"), finish(copy, "--resume", "--parallel-workers=3")]
        for end in ends:
            assert all(end[key] == wholes[algo][key] for key in ("status", "env_step", "train_iter")), end
        assert ends[0]["weights_sha256"] == ends[1]["weights_sha256"]
        print(f"  {len(landed)} kills so far; {algo} ended at {ends[0]['env_step']:,} steps", flush=True)
    print(", ".join(f"{landed.count(where)} {where}" for where in sorted(set(landed))), "- every resume ended right")


def recover(algo, rng, run_dir):
    flags = "--env=CartPole-v1", "--set=checkpoint.every=1024", "--parallel-workers=4", "--auto-recover", "--seed=3"
    with started(run_dir, algo, *flags) as launcher:
        for node in (2, 1, 0):  # a collector, the evaluator, the learner
            assert wait_until(launcher, (run_dir / "ckpt/latest.safetensors").exists)
            time.sleep(rng.uniform(0, 0.3))
            os.kill(read(run_dir / "nodes.json")[node]["pid"], signal.SIGKILL)
            assert wait_until(launcher, lambda node=node: read(run_dir / "nodes.json")[node]["restarts"])
        assert launcher.wait(300) == 0
        summary, restarts = read(run_dir / "summary.json"), [node["restarts"] for node in read(run_dir / "nodes.json")]
        print(f"{algo}: restarts {restarts}, return {summary['eval_return']} after {summary['env_step']:,} steps")
        assert summary["eval_return"] >= 475
        assert restarts == [1, 1, 1, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        for algo in RUNS:
            recover(algo, rng, Path(folder) / f"recover-{algo}")
        kills(options.kills, rng, Path(folder))


if __name__ == "__main__":
    main()
