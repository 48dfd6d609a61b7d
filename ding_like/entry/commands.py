"""How `ditask` starts a run from its flags."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ding_like.config.algorithms import spelled
from ding_like.config.layers import merged
from ding_like.entry.calling import call_main, call_stock, checked_main_name, in_package, log_to_console, run_here
from ding_like.entry.exits import exit_code
from ding_like.entry.launching import Flags, algo_and_env, launch_of, ray_runner
from ding_like.entry.platforms.spec import read_spec
from ding_like.entry.stock import PRELOAD
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.tasks import PlanShown
from ding_like.run.options import STORED, RunOptions
from ding_like.system.console import console
from ding_like.values.tree import leaves


def run_main(name: str, flags: Flags) -> int:
    return _run(flags, lambda options: partial(call_main, checked_main_name(name)))


def run_train(algo: str | None, env: str | None, flags: Flags) -> int:
    def prepare(options: RunOptions) -> Callable[[], object]:
        named = algo_and_env(algo, env)
        stored = dict(options.overrides).get(STORED)
        if files := (flags["config"] is not None) + (stored is not None):  # like every flag, these win over the files
            options.overrides.insert(files, ("train", named))
        options.tagged = True
        if stored == {} and not options.resume:  # the first launcher will send the stored config
            return partial(call_stock, named)
        if stored and not (stored.get("env", {}).get("id") or (stored.get("data") and stored.get("max_train_iter"))):
            raise UsageError(
                "the run's envs came from a script, so go on with that: "
                f"ditask --main MODULE.FUNC --resume --run-dir {shlex.quote(str(options.run_dir))}"
            )
        if not any("algo" in layer for layer in [named, *options.layers]):
            raise UsageError("name the algorithm, as in `ditask train ppo --env CartPole-v1`")
        given = dict(leaves(merged(named, *options.layers)))
        spelled(given.get("algo"))  # the nodes check the rest, since an algorithm's keys come with torch
        if not (given.get("env.id") or given.get("env") or given.get("data") or ":" in str(given.get("algo"))):
            raise UsageError("name the env with --env, such as --env CartPole-v1")
        return partial(call_stock, named)

    return _run(flags, prepare)


def _run(flags: Flags, prepare: Callable[[RunOptions], Callable[[], object]]) -> int:
    def command() -> None:
        package, spec = Path(flags["package"]).resolve(), read_spec(flags["platform_spec"])
        launch = launch_of(flags, spec, preload=(*PRELOAD, __name__))
        on_ray = flags["platform"] == "ray" and not flags["plan"]  # Ray starts each node in a copy of the package
        own_main = prepare(launch.options)
        main = partial(in_package, Path() if on_ray else package, own_main)
        if flags["plan"]:
            launch.options.plan_workers = launch.size
            try:
                run_here(main, launch.options)
            except PlanShown as plan:
                print(plan)
            else:
                raise UsageError("main returned without calling task.run(), so there is no plan to show")
        elif on_ray:
            ray_runner(package, spec)(launch, main)
        elif launch.needs_nodes:
            from ding_like.framework.parallel.launcher import Offer, run_nodes  # mpire takes 0.2 s to import

            offer = Offer(partial(in_package, Path(), own_main), package) if launch.options.elastic else None
            run_nodes(launch, main, offer=offer)
        else:
            run_here(main, launch.options, _outlast_env_crashes(launch.options))

    console.keep_until_exit()
    return exit_code(command)


def run_join(address: str, flags: Flags) -> int:
    def command() -> None:
        from ding_like.framework.parallel.hosts.guest import join_as_guest

        names = ("address", "advertise", "ports", "labels", "start_timeout", "heartbeat_timeout")
        given = {name: flags[name] for name in names if flags[name] is not None}
        log_to_console()
        join_as_guest(address, Launch(flags["parallel_workers"], protocol="tcp", preload=(*PRELOAD, __name__), **given))

    console.keep_until_exit()
    return exit_code(command)


def _outlast_env_crashes(options: RunOptions) -> str | None:
    if sys.platform != "linux":
        return None
    from ding_like.framework.parallel.launch.single_process import can_fork, continue_in_child

    return continue_in_child(options) if can_fork(options) else None
