"""Env steps a second beside Stable-Baselines3, in interleaved rounds."""

import argparse
import sys
from statistics import median

from harness import measure, print_machine, ratios
from workloads import WORKLOADS, ours, theirs

AHEAD = {"collect": {"max_policy_lag": 1}}
TWO = {"two workers, lag 1": {"workers": 2, **AHEAD}}
FOUR = {"four workers, lag 1": {"workers": 4, **AHEAD}}
ENV_WORKERS = {"subprocess envs": {"env": {"manager": "subprocess"}}}
LAYOUTS = {
    "ppo-small": TWO | FOUR,
    "ppo-wide": TWO,
    "dqn": TWO,
    "ppo-mujoco": ENV_WORKERS | TWO | FOUR,
    "sac": TWO | {"two threads": {"learn": {"threads": 2}}},
    "ppo-atari": ENV_WORKERS,
}
ON_A_GPU = {
    "eager": {"learn": {"device": "cuda", "compile": False}},
    "graphs": {"learn": {"device": "cuda", "compile": True}},
}
FILLER = 0.05
"""The share of a native env's rows that may be its resets. They cost us time, and are not counted as steps."""


def verify(name, layout, result, reference):
    for count in ("env_steps", "updates", "parameters"):
        slack = FILLER if count == "env_steps" and WORKLOADS[name]["env"]["manager"] == "native" else 0
        if not (1 - slack) * reference[count] <= result[count] <= reference[count]:
            sys.exit(f"{name}, {layout}: {result[count]} {count}, but Stable-Baselines3 has {reference[count]}")


def compare(name, rounds, device):
    layouts = {"one process": {}, **LAYOUTS[name]} if device == "cpu" else ON_A_GPU
    speeds = {layout: [] for layout in ["Stable-Baselines3", *layouts]}
    for _ in range(rounds):
        reference = measure(theirs, name=name, device=device)
        results = [reference, *(measure(ours, name=name, **layout) for layout in layouts.values())]
        for layout, result in zip(speeds, results, strict=True):
            verify(name, layout, result, reference)
            speeds[layout].append(result["env_steps"] / result["seconds"])
    counts = ", ".join(f"{reference[count]:,} {count}" for count in ("env_steps", "updates", "parameters"))
    print(f"\n{name}: {counts}")
    for layout, own in speeds.items():
        beside = f"; beside one process {ratios(own, speeds['one process'])}" if layout in LAYOUTS[name] else ""
        print(f"  {layout:20} {median(own):8,.0f} steps/s  {ratios(own, speeds['Stable-Baselines3'])}{beside}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags = parser.parse_args()
    print_machine("stable-baselines3")
    print(f"Medians of {flags.rounds} interleaved rounds; each ratio is taken within one round.")
    for name in flags.only:
        compare(name, flags.rounds, flags.device)


if __name__ == "__main__":
    main()
