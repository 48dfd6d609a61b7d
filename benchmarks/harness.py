"""What the benchmarks share: a measurement in a fresh process, and the line that says where it was made."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median

DITASK = Path(sys.executable).with_name("ditask")


def measure(function, python=sys.executable, /, **arguments):
    """Call a function of a benchmark's module in a fresh process. The module ends in `serve(globals())`."""
    command = [python, function.__code__.co_filename, "--call", function.__name__, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as scratch:  # Stable-Baselines3 leaves a folder for its logs
        environment = {**os.environ, "TMPDIR": scratch}
        done = subprocess.run(command, env=environment, cwd=scratch, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def serve(functions):
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(functions[sys.argv[2]](**json.loads(sys.argv[3]))))
    else:
        functions["main"]()


def train_command(config, folder, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return [DITASK, "train", f"--config={folder / 'config.json'}", f"--run-dir={folder / 'run'}", *flags]


def train(config, folder, *flags):
    """Run a stock pipeline from the command line, and return its summary."""
    done = subprocess.run(train_command(config, folder, *flags), capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads((folder / "run" / "summary.json").read_text())


def ratios(these, those):
    """The median of the ratios within each round, and their range."""
    each = [this / that for this, that in zip(these, those, strict=True)]
    return f"{median(each):5.2f} x  ({min(each):.2f} to {max(each):.2f})"


def print_machine(*packages):
    import numpy  # noqa: F401
    from threadpoolctl import threadpool_info

    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    kernels = ", ".join(
        f"{pool['internal_api']} {pool.get('architecture')}" for pool in threadpool_info() if pool["user_api"] == "blas"
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "gymnasium", *packages))
    print(f"{processor}, {os.cpu_count()} cores, {kernels}; Python {platform.python_version()}, {versions}")
