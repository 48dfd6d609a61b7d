"""Env steps a second beside Stable-Baselines3, in interleaved runs, and the memory of four workers."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil
from workloads import WORKLOADS

LAYOUTS = {
    "one process": {},
    "two workers, lag 1": {"workers": 2, "lag": 1},
    "four workers": {"workers": 4},
}


def measure(side, **arguments):
    command = [sys.executable, Path(__file__).with_name("workloads.py"), side, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as scratch:  # Stable-Baselines3 leaves a folder for its logs
        done = subprocess.run(
            command, env={**os.environ, "TMPDIR": scratch}, capture_output=True, text=True, timeout=600
        )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def compare(name, rounds):
    speeds = {layout: [] for layout in ["Stable-Baselines3", *LAYOUTS]}
    for _ in range(rounds):
        reference = measure("theirs", name=name)
        results = [reference, *(measure("ours", name=name, **layout) for layout in LAYOUTS.values())]
        for layout, result in zip(speeds, results, strict=True):
            for count in ("env_steps", "updates", "parameters"):
                if result[count] != reference[count]:
                    sys.exit(f"{name}, {layout}: {result[count]} {count}, but Stable-Baselines3 has {reference[count]}")
            speeds[layout].append(result["env_steps"] / result["seconds"])
    print(
        f"\n{name}: " + ", ".join(f"{reference[count]:,} {count}" for count in ("env_steps", "updates", "parameters"))
    )
    for layout, own in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, speeds["Stable-Baselines3"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {layout:20} {median(own):8,.0f} steps/s  {median(ratios):5.2f} x  ({spread})", flush=True)


def peak_memory_mb(algo):
    """The largest sum of PSS, over the launcher and everything below it, while the example trains on four workers."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ditask"), "--main", f"ding_like.example.{algo}.main"]
        flags = [
            "--parallel-workers=4",
            f"--run-dir={folder}",
            "--set=eval.stop_value=null",
            "--set=max_env_step=20000",
        ]
        launcher = psutil.Popen([*command, *flags], stderr=subprocess.DEVNULL)
        peak = 0
        while True:
            with suppress(psutil.Error):
                family = [launcher, *launcher.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            with suppress(psutil.TimeoutExpired):
                if launcher.wait(0.25):
                    sys.exit(f"the {algo} example failed")
                return peak / 1e6


def processor():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*WORKLOADS, "memory"])
    flags = parser.parse_args()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "gymnasium", "stable-baselines3"))
    print(f"{processor()}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}")
    print(f"Medians of {flags.rounds} interleaved rounds; each ratio is taken within one round.")
    for name in WORKLOADS:
        if flags.only in (None, name):
            compare(name, flags.rounds)
    if flags.only in (None, "memory") and sys.platform == "linux":
        print("\nPeak memory of four workers: " + ", ".join(f"{a} {peak_memory_mb(a):.0f} MB" for a in ("ppo", "dqn")))


if __name__ == "__main__":
    main()
