"""Reads a task's rank and the list of hosts from the variables that `srun` sets."""

import itertools
import re
from collections.abc import Mapping

from ding_like.config.resuming import named_run_dir
from ding_like.entry.platforms.ranks import Ranks
from ding_like.errors import UsageError
from ding_like.framework.parallel.roles import MAX_NODES
from ding_like.run.folder import RunFolder
from ding_like.run.options import RunOptions

_PORTS = range(15_000, 32_000)
"""These ports lie below the range that Linux assigns automatically."""


def find_ranks(environ: Mapping[str, str]) -> Ranks:
    try:
        job, step, rank = (int(environ[f"SLURM_{name}"]) for name in ("JOB_ID", "STEP_ID", "PROCID"))
        names = expand_hosts(environ["SLURM_STEP_NODELIST"])
        counts = _expand_counts(environ["SLURM_STEP_TASKS_PER_NODE"])
        turns = [
            (turn, place, name)
            for place, (name, count) in enumerate(zip(names, counts, strict=True))
            for turn in range(count)
        ]
        reserved = re.match(r"\d+", environ.get("SLURM_STEP_RESV_PORTS", ""))
    except KeyError as missing:
        raise UsageError(f"--platform slurm needs {missing.args[0]}. Start it as `srun ditask ...`.") from None
    except ValueError as error:
        raise UsageError(f"cannot read Slurm's variables: {error}") from None
    is_cyclic = environ.get("SLURM_DISTRIBUTION", "").startswith("cyclic")
    port = int(reserved[0]) if reserved else _PORTS[(job * 97 + step * 13) % len(_PORTS)]
    return Ranks(rank, [name for *_, name in (sorted(turns) if is_cyclic else turns)], port, f"slurm {job}.{step}")


def choose_run_dir(options: RunOptions, environ: Mapping[str, str]) -> bool:
    """Choose a run folder that a requeued job finds again. Return True if this job is requeued and has a run there."""
    options.run_dir = named_run_dir(options) or f"runs/slurm-{environ['SLURM_JOB_ID']}"
    return environ.get("SLURM_RESTART_COUNT", "0") != "0" and RunFolder.holds_run(options.run_dir)


def expand_hosts(text: str) -> list[str]:
    """Expand a Slurm host list, such as `gpu[08-10,12],rack[1-2]n[1-2]`, into host names."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), MAX_NODES + 1))
    return names


def _expand_numbers(text: str) -> list[str]:
    spans = [(first, last or first) for first, _, last in (span.partition("-") for span in text.split(","))]
    return [
        str(n).zfill(len(first)) for first, last in spans for n in range(int(first), int(last) + 1)[: MAX_NODES + 1]
    ]


def _expand_counts(text: str) -> list[int]:
    """Expand Slurm's task counts: `2(x3),1` becomes `[2, 2, 2, 1]`."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]
