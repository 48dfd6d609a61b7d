"""`ditask sweep` and `ding_like.sweep`."""

import logging
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from ding_like.config.layers import merged
from ding_like.config.sources import Source, read_layer, with_absolute_paths
from ding_like.entry.calling import checked_main_name, log_to_console
from ding_like.entry.compare import Comparison
from ding_like.entry.exits import exit_code
from ding_like.entry.launching import Flags, Main, algo_and_env, overrides_of, ray_address
from ding_like.entry.platforms.spec import read_spec
from ding_like.entry.results.finding import find_runs
from ding_like.entry.results.groups import Settings
from ding_like.entry.sweep.checking import Checked, check
from ding_like.entry.sweep.closing_words import closing_words
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.program import Program
from ding_like.entry.sweep.progress import Progress
from ding_like.entry.sweep.runs import Sweep
from ding_like.entry.sweep.scheduler import Scheduler
from ding_like.entry.sweep.space import split_flags
from ding_like.entry.sweep.workers import LocalWorkers, Workers
from ding_like.errors import RunError, UsageError
from ding_like.framework.runtime.cores import own_cores
from ding_like.run.files import write_atomically
from ding_like.run.folder import fresh_folder
from ding_like.run.sweep_folder import BEST, SWEEP, SweepFolder
from ding_like.run.yaml_text import Dumper
from ding_like.system.console import console
from ding_like.system.interrupts import Interrupts
from ding_like.values.tree import nested

logger = logging.getLogger("ding_like")

PathLike = str | os.PathLike[str]


@console.held()
def sweep(
    config: Source | None = None,
    vary: Mapping[str, Any] | None = None,
    *,
    seeds: int | None = None,
    trials: int | None = None,
    jobs: int | None = None,
    main: str | Main | None = None,
    package: PathLike | None = None,
    metric: str | None = None,
    minimize: bool = False,
    sweep_dir: PathLike | None = None,
    resume: bool = False,
    platform: str | None = None,
    platform_spec: str | None = None,
) -> dict[str, Any]:
    """Train on a grid of seeds and settings, or with `trials` search among the settings, as `ditask sweep` does.

    `vary` gives each key a list of values, or a range such as "1e-4..1e-2".
    Returns the `sweep_dir`, its `runs`, the `groups` that `compare` gives, a `table` of them, and a search's `best`.
    """
    given: dict[str, Any] = {"seeds": seeds, "trials": trials, "metric": metric, "minimize": minimize, "vary": vary}
    given |= {"main": _name_of(main), "config": with_absolute_paths(read_layer(config or {}))}
    given |= {"package": package and str(Path(package).resolve())}
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise UsageError(f"jobs is a whole number from 1, not {jobs!r}")
    if platform not in (None, "ray") or (platform_spec and not platform):
        raise UsageError("a sweep runs on this host, or with --platform ray, and perhaps a --platform-spec, on Ray")
    path = None if sweep_dir is None else Path(sweep_dir).expanduser().absolute()
    definition = Definition.of(given, _stored_definition(path, resume))
    _refuse_incomplete(definition, path if resume else None)

    interrupts = Interrupts()
    with interrupts.deferring(), ExitStack() as cleanup:
        folder = _open_folder(path, definition, cleanup)
        workers = _start_workers(definition, jobs, platform, platform_spec, folder.path, cleanup)
        # Ray starts each worker in a copy of the package.
        program = Program.of(definition, Path() if platform else Path(definition.package), main)
        scheduler = Scheduler(workers, interrupts)
        checked = check(definition, program, scheduler)
        best = _run(definition, program, folder, workers, scheduler, checked)
        return _result(folder, definition, best)
    return {"status": "interrupted"}  # the caller's own handler has taken the signal


def run_sweep(algo: str | None, env: str | None, flags: Flags) -> int:
    def command() -> None:
        if flags["main"] and (algo or env):
            raise UsageError("--main has its own algorithm and env. Leave ALGO and --env out, or use --set.")
        layers = [layer for _, layer in overrides_of(flags)]
        layers.insert(flags["config"] is not None, algo_and_env(algo, env))  # like every flag, these win over the file
        passed = "seeds trials jobs main package metric minimize sweep_dir resume platform platform_spec"
        log_to_console()
        print(sweep(merged(*layers), split_flags(flags["vary"]), **{it: flags[it] for it in passed.split()})["table"])

    console.keep_until_exit()
    return exit_code(command)


def _name_of(main: str | Main | None) -> str | None:
    if callable(main):
        return f"{main.__module__}.{getattr(main, '__name__', 'main')}"
    return main and checked_main_name(main)


def _stored_definition(path: Path | None, resume: bool) -> dict[str, Any]:
    if resume and path is None:
        raise UsageError("--resume goes on with a stored sweep. Name its folder with --sweep-dir.")
    if path is None or SweepFolder.is_empty(path):  # also that of a sweep which was killed before its first run
        return {}
    if not (path / SWEEP).exists():
        raise UsageError(f"{path} holds other files, and a sweep overwrites nothing. Choose another folder.")
    if not resume:
        raise UsageError(f"{path} already holds a sweep. Choose another folder, or go on with it with --resume.")
    return SweepFolder(path).definition


def _refuse_incomplete(definition: Definition, resumed: Path | None) -> None:
    if not (definition.main or "algo" in definition.config or "algo" in definition.vary):
        if resumed:
            raise UsageError(f"there is no sweep to resume in {resumed}")
        raise UsageError("name what to sweep, as in `ditask sweep ppo --env CartPole-v1`, or with --main")
    if definition.trials and find_spec("optuna") is None:
        raise UsageError("--trials needs Optuna. In ding_like's folder, run: pip install '.[search]'")


def _open_folder(path: Path | None, definition: Definition, cleanup: ExitStack) -> SweepFolder:
    is_new = path is None or not path.exists()
    if path is None:
        env = definition.config.get("env")
        words = ["sweep", definition.main or definition.config.get("algo"), isinstance(env, dict) and env.get("id")]
        try:
            path = fresh_folder(Path("runs").absolute(), "-".join(map(str, filter(None, words))))
        except OSError as error:
            raise UsageError(f"cannot make the sweep's folder: {error}. Choose another with --sweep-dir.") from None
    folder = cleanup.enter_context(SweepFolder.locked(path))
    if is_new:
        cleanup.callback(folder.remove_if_unused)
    return folder


def _start_workers(
    definition: Definition, jobs: int | None, platform: str | None, spec: str | None, path: Path, cleanup: ExitStack
) -> Workers:
    if platform:
        address = ray_address()
        from ding_like.entry.sweep.on_ray import RayWorkers

        return RayWorkers(address, read_spec(spec), definition, jobs, path, cleanup)
    count = min(jobs or own_cores(), definition.runs)
    if count > own_cores():
        logger.warning("The %d jobs share %d cores, which helps only if the envs mostly wait.", count, own_cores())
    return LocalWorkers(count, max(own_cores() // count, 1), cleanup)


def _run(
    definition: Definition,
    program: Program,
    folder: SweepFolder,
    workers: Workers,
    scheduler: Scheduler,
    checked: Checked,
) -> Settings | None:
    """Do the runs that are left, and return a search's best settings."""
    lacks_default = bool(definition.trials) and not checked.has_default
    folder.definition, folder.planned = asdict(definition), definition.runs - definition.seeds * lacks_default
    folder.mark("running")
    print(f"{folder.planned} runs, {workers.count} at a time, in {folder.path}", file=sys.stderr)
    try:
        with closing(Progress(folder)) as progress:
            shared = Sweep(definition, program, folder, progress, workers.cores)
            best = _search(shared, scheduler, checked) if definition.trials else None
            if not definition.trials:
                scheduler.run(shared.on_grid())
    except BaseException as error:
        with suppress(RunError):
            folder.mark("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        if isinstance(error, KeyboardInterrupt):
            print(f"To go on: ditask sweep --resume --sweep-dir {shlex.quote(str(folder.path))}", file=sys.stderr)
        raise
    if not any(entry.status == "finished" for entry in folder.entries.values()):
        folder.mark("failed")
        first = next(iter(folder.entries.values()))
        raise RunError(f"every run of the sweep failed. {first.name}: {first.error}")
    folder.mark("finished")
    return best


def _search(shared: Sweep, scheduler: Scheduler, checked: Checked) -> Settings | None:
    from ding_like.entry.sweep.search import Search

    with ExitStack() as cleanup:
        search = Search(shared, checked.whole_numbers, cleanup)
        for line in search.describe_ranges():
            shared.progress.say(line)
        scheduler.run(search.trials())
        if (best := search.best()) is None:
            return None
    config = merged(shared.definition.config, nested(best.settings))
    config = {key: value for key, value in config.items() if key not in ("seed", "run_dir")}
    write_atomically(shared.folder.path / BEST, yaml.dump(config, Dumper=Dumper, sort_keys=False).encode())
    finalists = {f"best-trial-{Path(best.name).name}/": best.settings}
    finalists |= {"default/": {}} if checked.has_default else {}
    runs = shared.on_seeds(finalists, shared.definition.first_seed + 1)
    shared.folder.planned = len(shared.folder.entries)
    scheduler.run(runs)
    return best.settings


def _result(folder: SweepFolder, definition: Definition, best: Settings | None) -> dict[str, Any]:
    words = list(closing_words(folder, best))
    try:
        comparison = Comparison(find_runs([folder.path]), definition.metric, definition.minimize)
    except UsageError as error:
        raise RunError("\n".join([str(error), *words])) from None
    return {
        "status": folder.status,
        "sweep_dir": str(folder.path),
        "runs": list(map(asdict, folder.entries.values())),
        "groups": comparison.rows,
        "table": "\n".join([comparison.table(), "", *words]),
        "best": best,
    }
