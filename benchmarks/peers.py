"""Env steps a second beside sb3-contrib, SBX and RLtools, on one core, in interleaved rounds. Linux only."""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import peer_rltools
import peer_sb3
from harness import measure, print_machine, ratios, serve, train
from workloads import config_of


class Row(NamedTuple):
    peers: list[str]
    untimed: int
    """Env steps: the warm-up, and then the first updates, in which SBX compiles and we record."""
    timed: int
    """Env steps, a multiple of `untimed`, since our clock is read from the log."""


ROWS = {
    "ppo-small": Row(["sbx"], 2048, 48 * 1024),
    "ppo-lstm": Row(["sb3_contrib"], 2048, 16 * 1024),
    "dqn": Row(["sbx"], 2000, 16_000),
    "ppo-mujoco": Row(["sbx"], 4096, 8 * 2048),
    "ppo-mujoco-raw": Row(["rltools"], 4096, 8 * 2048),
    "sac": Row(["sbx", "rltools"], 300, 600),
    "qrdqn": Row(["sb3_contrib"], 200, 1800),
    "tqc": Row(["sb3_contrib", "sbx"], 200, 400),
    "crossq": Row(["sb3_contrib", "sbx"], 200, 400),
}
LEARNED = ("weight", "bias", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "log_std")
"""A checkpoint holds running statistics too."""


def ours(name, untimed, timed):
    from ding_like.run import read_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        train(config_of(name, max_env_step=untimed + timed, log={"every": untimed}), Path(folder))
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        model = read_checkpoint(Path(folder, "run/ckpt/latest.safetensors"))["model"]
    first, *_, last = (row for row in rows if "learn/loss" in row and row["env_step"] >= untimed)
    return {
        "seconds": last["wall_s"] - first["wall_s"],
        "env_steps": last["env_step"] - first["env_step"],
        "updates": last["train_iter"] - first["train_iter"],
        "parameters": sum(array.size for key, array in model.items() if key.endswith(LEARNED)),
    }


def verify(name, side, result, reference):
    for count in result.keys() - {"seconds"}:  # RLtools does not show its parameters
        if result[count] != reference[count]:
            sys.exit(f"{name}: {side} has {result[count]} {count}, and we have {reference[count]}")


def compare(name, rounds, runners):
    row = ROWS[name]
    seconds = {side: [] for side in ["ours", *row.peers]}
    for _ in range(rounds):
        results = {side: runners[side](name=name, untimed=row.untimed, timed=row.timed) for side in seconds}
        for side, result in results.items():
            verify(name, side, result, results["ours"])
            seconds[side].append(result["seconds"])
    steps, updates = results["ours"]["env_steps"], results["ours"]["updates"]
    print(f"\n{name}: {steps:,} env steps and {updates:,} updates are timed")
    for side, own in seconds.items():
        beside = "" if side == "ours" else f"  ours: {ratios(own, seconds['ours'])}"
        print(f"  {side:12} {median(own):5.2f} s {steps / median(own):8,.0f} steps/s{beside}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the interpreter that has sb3-contrib, sbx-rl, rltools and mujoco")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    flags = parser.parse_args()
    python = flags.python.absolute()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX would use every core
    print_machine()
    if any("rltools" in ROWS[name].peers for name in flags.only):
        print(f"RLtools links to {measure(peer_rltools.load_blas, python)}")
        if "OPENBLAS_CORETYPE" in os.environ:
            print("OPENBLAS_CORETYPE is set, which may keep RLtools from this processor's fastest kernels.")
    with tempfile.TemporaryDirectory() as cache:
        runners = {
            "ours": partial(measure, ours),
            "sb3_contrib": partial(measure, peer_sb3.run, python, package="sb3_contrib"),
            "sbx": partial(measure, peer_sb3.run, python, package="sbx"),
            "rltools": partial(measure, peer_rltools.run, python, cache=cache),
        }
        for name in flags.only:
            compare(name, flags.rounds, runners)


if __name__ == "__main__":
    serve(globals())
