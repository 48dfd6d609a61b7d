"""Trains through `ditask` and checks the scores. Name some parts to run only those."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

EXAMPLES = Path(__file__).parents[1] / "ding_like" / "example"
SOLVED = 475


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


def median_return(*flags):
    return median(train(*flags, f"--seed={seed}")["eval_return"] for seed in range(3))


def examples():
    """Five seeds each, then one seed on every layout."""
    for algo in ("ppo", "dqn"):
        main = "--package=.", f"--main={algo}.main"
        seeds = [train(*main, f"--seed={seed}") for seed in range(5)]
        if sum(summary["eval_return"] >= SOLVED for summary in seeds) < 4:
            yield f"{algo} solved fewer than four of five seeds"
        layouts = [
            train(*main, f"--parallel-workers={workers}", f"--topology={topology}")
            for workers in range(2, 7)
            for topology in ("mesh", "star")
        ]
        if {summary["weights_sha256"] for summary in layouts} != {seeds[0]["weights_sha256"]}:
            yield f"{algo}'s weights depend on the layout"


def memory():
    flags = "train", "ppo", "--config=memory.yaml"
    if median_return(*flags) < SOLVED:
        yield "the LSTM did not solve CartPole without velocities"
    if median_return(*flags, "--set=model.rnn=null") >= 150:
        yield "the MLP did well without velocities, so the task does not test memory"


def main():
    parts = {part.__name__: part for part in (examples, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    sys.exit("\n".join(miss for name in parser.parse_args().only for miss in parts[name]()) or None)


if __name__ == "__main__":
    main()
