"""Disturbs runs at random, and checks that each ends with the weights and the metrics of an unbroken one. Linux only.

The disturbances are kills of the whole run or of one node, interrupts, pauses, and guests that join and leave.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from ding_like.framework import Role, tag

DITASK = str(Path(sys.executable).with_name("ditask"))
ITERATIONS, STEPS = 200, 64
CARTPOLE, PENDULUM = {"id": "CartPole-v1", "num": 8}, {"id": "Pendulum-v1", "num": 8}
BITS = {"id": "ding_like.example.envs.bit_flip:BitFlip", "num": 8}
FROM_REPLAY = {"learn": {"updates": 2, "batch_size": 32}, "replay": {"size": 3000, "warmup": 200, "nstep": 3}}
CONFIGS = {
    "ppo": {"algo": "ppo", "env": CARTPOLE | {"normalize": True}, "learn": {"epochs": 2, "batch_size": 32}},
    "lstm": {"algo": "ppo", "env": CARTPOLE, "model": {"hidden": [16], "rnn": "lstm"}, "learn": {"epochs": 1}},
    "a2c": {"algo": "a2c", "env": PENDULUM},
    "impala": {"algo": "impala", "env": CARTPOLE},
    "dqn": {"algo": "dqn", "env": CARTPOLE, **FROM_REPLAY, "replay": FROM_REPLAY["replay"] | {"prioritized": True}},
    "sac": {"algo": "sac", "env": PENDULUM, **FROM_REPLAY},
    "td3": {"algo": "td3", "env": PENDULUM, **FROM_REPLAY},
    "pqn": {"algo": "pqn", "env": CARTPOLE, "learn": {"epochs": 1}},
    "qrdqn": {"algo": "qrdqn", "env": CARTPOLE, **FROM_REPLAY, "model": {"hidden": [16], "rnn": "gru", "rnn_size": 8}},
    "rainbow": {"algo": "rainbow", "env": BITS, **FROM_REPLAY, "replay": FROM_REPLAY["replay"] | {"hindsight": True}},
    "tqc": {"algo": "tqc", "env": PENDULUM, **FROM_REPLAY},
    "crossq": {"algo": "crossq", "env": CARTPOLE, **FROM_REPLAY, "model": {"hidden": [32], "critic_width": 32}},
}
DISTURBANCES = ["kill", "kill in a save", "interrupt", "kill a node", "pause", "join"]


@tag(Role.LEARNER)
def dawdle(ctx):
    """Keeps the run from ending before its disturbances have happened."""
    if (pace := Path(os.environ["PACE"])).exists():
        time.sleep(float(pace.read_text() or 0))


def config_of(name):
    return {
        "max_env_step": ITERATIONS * STEPS,
        "use": ["exact:dawdle"],
        "model": {"hidden": [32, 32]},
        "collect": {"n_sample": STEPS, "max_policy_lag": int(name in ("ppo", "impala", "td3"))},
        "eval": {"every": 1000, "episodes": 2, "stop_value": None},
        "checkpoint": {"every": 2500, "every_s": 0.1},
        "log": {"tensorboard": False},
        **CONFIGS[name],
    }


class Run:
    def __init__(self, name, rng, cleanup):
        self.folder, self.rng = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), rng
        self.run_dir, self._cleanup, self.happened = self.folder / "run", cleanup, []
        (self.folder / "config.json").write_text(json.dumps(config_of(name)))

    def start(self, *flags):
        environment = {**os.environ, "PACE": str(self.folder / "pace"), "DITASK_TOKEN": self.folder.name}
        with (self.folder / "console").open("a") as console:
            print("$ ditask", *flags, file=console, flush=True)
            process = subprocess.Popen([DITASK, *flags], stderr=console, env=environment, start_new_session=True)
        self._cleanup.callback(end, process, signal.SIGKILL)
        return process

    def launch(self, *flags):
        own = f"--package={Path(__file__).parent}", f"--config={self.folder / 'config.json'}"
        before, resumes = self.nodes(), (self.run_dir / "config.yaml").exists()
        self.launcher = self.start("train", *own, f"--run-dir={self.run_dir}", *["--resume"] * resumes, *flags)
        self.wait_until(lambda: self.nodes() != before)

    def nodes(self):
        with suppress(FileNotFoundError):
            return json.loads((self.run_dir / "nodes.json").read_text())

    def pace(self, seconds):
        (self.folder / "pace").write_text(str(seconds))

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            self.require(self.launcher.poll() is None and time.monotonic() < deadline, "it ended or stalled early")
            time.sleep(0.0005)

    def outcome(self):
        self.pace(0)
        self.require(self.launcher.wait(120) == 0, "it failed")
        rows = map(json.loads, (self.run_dir / "metrics.jsonl").read_text().splitlines())
        weights = json.loads((self.run_dir / "summary.json").read_text())["weights_sha256"]
        return weights, [row | {"wall_s": 0} for row in rows if "resumed" not in row]

    def require(self, holds, problem):
        assert holds, f"{problem} after {self.happened}:\n{(self.folder / 'console').read_text()}"

    def disturb(self, kinds):
        layout = ["--auto-recover"] * ("kill a node" in kinds) + ["--elastic"] * ("join" in kinds)
        self.pace(0.03)
        self.launch(f"--parallel-workers={self.rng.choice([1, 2, 4])}", *layout)
        for kind in kinds:
            time.sleep(self.rng.uniform(0, 0.6))
            self.happened.append(kind)
            if kind == "pause":
                os.killpg(self.launcher.pid, signal.SIGSTOP)
                time.sleep(self.rng.uniform(0.1, 1))
                os.killpg(self.launcher.pid, signal.SIGCONT)
            elif kind == "join":
                self._join_and_leave()
            elif kind == "kill a node":
                victim = self.rng.choice(self.nodes())
                os.kill(victim["pid"], signal.SIGKILL)
                self.wait_until(lambda pid=victim["pid"]: all(node["pid"] != pid for node in self.nodes()))
            else:
                self.wait_until(lambda kind=kind: "save" not in kind or any(self.run_dir.glob("ckpt/**/.*.partial")))
                end(self.launcher, signal.SIGINT if kind == "interrupt" else signal.SIGKILL)
                self.launch(f"--parallel-workers={self.rng.choice([1, 2, 4])}", *layout)

    def _join_and_leave(self):
        address = re.findall(r"run: ditask join (\S+)", (self.folder / "console").read_text())[-1]
        count, guests = len(self.nodes()), self.rng.choice([1, 2, 3])
        self.pace(0.3)
        guest = self.start("join", address, f"--parallel-workers={guests}")
        self.wait_until(lambda: len(self.nodes()) == count + guests)
        self.pace(0.03)
        time.sleep(self.rng.uniform(0, 0.6))
        self.happened.append("departure")
        end(guest, self.rng.choice([signal.SIGKILL, signal.SIGINT]))
        self.wait_until(lambda: len(self.nodes()) == count)


def end(process, signum):
    if process.poll() is None:
        os.killpg(process.pid, signum)
    process.wait(60)


@cache
def unbroken(name):
    with ExitStack() as cleanup:
        (run := Run(name, None, cleanup)).launch()
        return run.outcome()


def disturbed(seed):
    rng = random.Random(seed)
    name = rng.choice(list(CONFIGS))
    with ExitStack() as cleanup:
        (run := Run(name, rng, cleanup)).disturb(rng.sample(DISTURBANCES, 2))
        (weights, rows), wanted = run.outcome(), unbroken(name)
        run.require(weights == wanted[0], f"{name}, with the seed {seed}, ended with other weights")
        run.require(rows == wanted[1], f"{name}, with the seed {seed}, ended with other metrics")
    return run.happened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    happened, failures = Counter(), 0
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(unbroken, CONFIGS))
        for done, run in enumerate([threads.submit(disturbed, flags.seed + seed) for seed in range(flags.runs)], 1):
            if error := run.exception():
                failures += 1
                print(f"seed {flags.seed + done - 1}: {error}", flush=True)
            else:
                happened.update(run.result())
            if not done % 20 or done == flags.runs:
                print(f"{done - failures} of {done} runs match: {dict(happened)}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
