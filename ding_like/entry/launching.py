"""From `ditask`'s flags, and a platform's variables, to a checked launch."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ding_like.config.resuming import take_stored_config
from ding_like.config.sources import PATH_KEYS, read_assignment, read_file, with_absolute_paths
from ding_like.entry.platforms import kubernetes, slurm
from ding_like.entry.platforms.ranks import launch_flags
from ding_like.entry.platforms.spec import Spec
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.roles import parse_roles
from ding_like.run.options import STORED, RunOptions

Flags = Mapping[str, Any]
Main = Callable[[], object]


def launch_of(flags: Flags, spec: Spec, preload: tuple[str, ...]) -> Launch:
    if flags["max_retries"] is not None and not flags["auto_recover"]:
        raise UsageError("--max-retries limits --auto-recover, which is not given")
    options = _options_of(flags)
    flags = {**flags, **_placed(flags, spec)}
    counted = flags["roles"] is not None and flags["world_size"] is None
    workers = flags["parallel_workers"] or (len(parse_roles(flags["roles"])) if counted else 1)
    given = {field.name: flags[field.name] for field in fields(Launch) if flags.get(field.name) is not None}
    if flags["no_timeouts"]:
        given |= {"start_timeout": math.inf, "heartbeat_timeout": math.inf}
    if flags["redis"] is not None:
        given["mq_type"] = "redis"
    launch = Launch(workers, options=options, preload=preload, **given)

    requeued = flags["platform"] == "slurm" and not launch.joins and slurm.choose_run_dir(options, os.environ)
    if flags["resume"] and launch.joins:  # the first launcher has the run, and sends its config
        options.overrides.insert(0, (STORED, {}))
    elif flags["resume"] or requeued:
        take_stored_config(options)
    return launch


def ray_runner(package: Path, spec: Spec) -> Callable[[Launch, Main], None]:
    address = ray_address()
    from ding_like.entry.platforms.on_ray import run_on_ray

    return partial(run_on_ray, address=address, package=package, spec=spec)


def ray_address() -> str:
    if not (address := os.environ.get("RAY_ADDRESS", "").strip()):
        raise UsageError(
            "--platform ray needs a running cluster, named in RAY_ADDRESS. Start one with `ray start --head`, add "
            "hosts with `ray start --address HEAD:6379`, and on one of them set RAY_ADDRESS=HEAD:6379."
        )
    if find_spec("ray") is None:
        raise UsageError("--platform ray needs Ray. In ding_like's folder, run: pip install '.[ray]'")
    return address


def algo_and_env(algo: str | None, env: str | None) -> dict[str, Any]:
    """The config layer that ALGO and --env give."""
    return ({} if algo is None else {"algo": algo}) | ({} if env is None else {"env": {"id": env}})


def overrides_of(flags: Flags) -> list[tuple[str, Mapping[str, Any]]]:
    """The config layers that the flags give, each with its flag."""
    layers = [] if flags["config"] is None else [(f"--config {flags['config']}", read_file(flags["config"]))]
    layers += [("--set", read_assignment(text)) for text in flags["assignments"]]
    layers += [(f"--{key.replace('_', '-')}", {key: flags[key]}) for key in PATH_KEYS if flags[key]]
    layers += [] if flags["seed"] is None else [("--seed", {"seed": flags["seed"]})]
    return [(source, with_absolute_paths(layer)) for source, layer in layers]


def _options_of(flags: Flags) -> RunOptions:
    options = RunOptions(run_dir=flags["run_dir"], timeouts=not flags["no_timeouts"], profile=flags["profile"])
    options.drop_damaged_replay = flags["drop_damaged_replay"]
    options.overrides = overrides_of(flags)
    return options


def _placed(flags: Flags, spec: Spec) -> Flags:
    """The flags that follow from the platform."""
    match flags["platform"]:
        case "slurm":
            return launch_flags(slurm.find_ranks(os.environ), spec, flags)
        case "k8s":
            pods = flags["world_size"] and flags["world_size"] // (flags["parallel_workers"] or 1)
            return launch_flags(kubernetes.find_ranks(os.environ, pods), spec, flags)
        case "ray":
            names = ("address", "advertise", "ports", "attach_to", "node_ids", "world_size")
            unwanted = [f"--{name.replace('_', '-')}" for name in names if flags[name] is not None]
            if unwanted := unwanted + ["the spec's tasks"] * bool(spec.tasks):
                raise UsageError(f"Ray places the nodes, so leave {unwanted[0]} out. --parallel-workers counts them.")
            return {"protocol": "tcp"}
    if flags["platform_spec"] is not None:
        raise UsageError("--platform-spec is for a --platform, which is not given")
    return {}
