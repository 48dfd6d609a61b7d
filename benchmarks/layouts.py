"""Trains the PPO and DQN examples to the end on every layout, and checks that the weights are the same."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "ding_like" / "example"


def train(*flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ditask"), *flags, f"--run-dir={folder}"]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=7200)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        summary = json.loads((Path(folder) / "summary.json").read_text())
    print(
        f"{summary['env_step']:9,} steps {seconds:6.1f} s  return {summary['eval_return']:7.1f}  "
        f"{summary['weights_sha256'][:12]}  {' '.join(flags)}",
        flush=True,
    )
    return summary


def misses():
    for algo in ("ppo", "dqn"):
        main = "--package=.", f"--main={algo}.main"
        alone = train(*main)
        layouts = [
            train(*main, f"--parallel-workers={workers}", f"--topology={topology}")
            for workers in range(2, 7)
            for topology in ("mesh", "star")
        ]
        if {summary["weights_sha256"] for summary in layouts} != {alone["weights_sha256"]}:
            yield f"{algo}'s weights depend on the layout"


if __name__ == "__main__":
    sys.exit("\n".join(misses()) or None)
