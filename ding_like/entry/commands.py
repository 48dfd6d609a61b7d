"""How `ditask` starts a run from its flags."""

import inspect
import logging
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ding_like.config.resolve import resolve
from ding_like.config.resuming import take_stored_config
from ding_like.config.sources import read_assignment, read_file
from ding_like.entry.exits import exit_code
from ding_like.entry.stock import PRELOAD, run_stock_pipeline
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch import Launch
from ding_like.framework.parallel.recovery import run_with_retries
from ding_like.framework.parallel.reports import explain
from ding_like.framework.roles import parse_roles
from ding_like.framework.tasks import PlanShown
from ding_like.names import find_callable
from ding_like.run.logs import logging_node
from ding_like.run.options import RunOptions, using_options

Flags = Mapping[str, Any]


def run_main(name: str, flags: Flags) -> int:
    name = name.replace(":", ".")  # as an env is named

    def prepare(options: RunOptions) -> Callable[[], object]:
        if "." not in name.strip(".") or name.endswith(".py"):
            stem = Path(name).stem or "ppo"
            raise UsageError(f"--main takes MODULE.FUNC, such as {stem}.main, but got {name!r}")
        return partial(_call_main, name)

    return _run(flags, prepare)


def run_train(algo: str | None, env: str | None, flags: Flags) -> int:
    def prepare(options: RunOptions) -> Callable[[], object]:
        named = ({} if algo is None else {"algo": algo}) | ({} if env is None else {"env": {"id": env}})
        if files := (flags["config"] is not None) + flags["resume"]:  # like every flag, these win over the files
            options.overrides.insert(files, ("train", named))
        if not any("algo" in layer for layer in [named, *(layer for _, layer in options.overrides)]):
            raise UsageError("name the algorithm, as in `ditask train ppo --env CartPole-v1`")
        options.tagged = True
        if not resolve(named, [layer for _, layer in options.overrides])["env"]["id"]:
            raise UsageError("name the env with --env, such as --env CartPole-v1")
        return partial(_train, named)

    return _run(flags, prepare)


def _run(flags: Flags, prepare: Callable[[RunOptions], Callable[[], object]]) -> int:
    def command() -> None:
        launch = _launch_of(flags)
        main = partial(_in_package, str(Path(flags["package"]).resolve()), prepare(launch.options))
        if flags["plan"]:
            launch.options.plan_workers = launch.workers
            try:
                _run_here(main, launch.options)
            except PlanShown as plan:
                print(plan)
            else:
                raise UsageError("main returned without calling task.run(), so there is no plan to show")
        elif launch.needs_nodes:
            from ding_like.framework.parallel.supervisor import supervise  # mpire takes 0.2 s to import

            supervise(launch, main)
        else:
            _run_here(main, launch.options)

    return exit_code(command)


def _run_here(main: Callable[[], object], options: RunOptions) -> None:
    with using_options(options), logging_node() as log:
        try:
            run_with_retries(main)
        except Exception as error:
            log.note(f"failed: {explain(error)}")
            raise


def _launch_of(flags: Flags) -> Launch:
    options = RunOptions(run_dir=flags["run_dir"], timeouts=not flags["no_timeouts"], profile=flags["profile"])
    if flags["config"] is not None:
        options.overrides.append((f"--config {flags['config']}", read_file(flags["config"])))
    options.overrides += [("--set", read_assignment(text)) for text in flags["assignments"]]
    if flags["seed"] is not None:
        options.overrides.append(("--seed", {"seed": flags["seed"]}))
    if flags["resume"]:
        take_stored_config(options)
    if flags["max_retries"] is not None and not flags["auto_recover"]:
        raise UsageError("--max-retries limits --auto-recover, which is not given")
    workers = flags["parallel_workers"] or (1 if flags["roles"] is None else len(parse_roles(flags["roles"])))
    given = {field.name: flags[field.name] for field in fields(Launch) if flags.get(field.name) is not None}
    if flags["no_timeouts"]:
        given |= {"start_timeout": math.inf, "heartbeat_timeout": math.inf}
    if flags["redis"] is not None:
        given["mq_type"] = "redis"
    return Launch(workers, options=options, preload=(*PRELOAD, __name__), **given)


def _in_package(package: str, main: Callable[[], object]) -> None:
    """Runs in each node."""
    sys.path.insert(0, package)
    logger = logging.getLogger("ding_like")
    logger.handlers[:] = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    main()


def _train(config: Mapping[str, Any]) -> None:
    import_module("ding_like.entry.preloading")
    run_stock_pipeline(config)


def _call_main(name: str) -> None:
    module, _, function = name.rpartition(".")
    main = find_callable(module, function, f"--main {name}")
    try:
        inspect.signature(main).bind()
    except TypeError as error:
        raise UsageError(f"--main {name} must be callable without arguments: {error}") from None
    main()
