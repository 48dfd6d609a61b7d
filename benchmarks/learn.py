"""Trains the examples on CartPole through `ditask`: five seeds each, then one seed on every layout."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "ding_like" / "example"
SOLVED = 475


def train(algo, seed, workers=1, topology="mesh"):
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ditask"), "--package=.", f"--main={algo}.main", f"--seed={seed}"]
        flags = [f"--parallel-workers={workers}", f"--topology={topology}", f"--run-dir={folder}"]
        start = time.perf_counter()
        done = subprocess.run([*command, *flags], cwd=EXAMPLES, capture_output=True, text=True, timeout=900)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        summary = json.loads((Path(folder) / "summary.json").read_text())
    print(
        f"{algo}  seed {seed}  {workers} on {topology}  {summary['env_step']:7,} steps  {seconds:5.1f} s  "
        f"return {summary['eval_return']:5.1f}  {summary['weights_sha256'][:12]}",
        flush=True,
    )
    return summary


def main():
    misses = []
    for algo in ("ppo", "dqn"):
        seeds = [train(algo, seed) for seed in range(5)]
        if sum(summary["eval_return"] >= SOLVED for summary in seeds) < 4:
            misses.append(f"{algo} solved fewer than four of five seeds")
        layouts = [train(algo, 0, workers, topology) for workers in range(2, 7) for topology in ("mesh", "star")]
        if {summary["weights_sha256"] for summary in layouts} != {seeds[0]["weights_sha256"]}:
            misses.append(f"{algo}'s weights depend on the layout")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
