"""The stock pipelines, behind `ding_like.train` and `ditask train`."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ding_like import framework
from ding_like.config.algorithms import spelled
from ding_like.config.layers import merged
from ding_like.config.resolve import compile_config
from ding_like.config.resuming import stored_config
from ding_like.config.sources import Source, read_layer, with_absolute_paths
from ding_like.errors import ConfigError, StopTraining
from ding_like.framework import OfflineRLContext, OnlineRLContext, Task
from ding_like.framework.parallel.launch.control_pipe import call_launcher
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.run.options import STORED, current_options, using_options
from ding_like.system.console import console
from ding_like.system.env_programs import ending_programs
from ding_like.values.tree import leaves

PRELOAD = ("ding_like.entry.preloading", __name__)
OnEval = Callable[[dict[str, Any]], object]


@console.held()
def train(
    config: Source,
    workers: int = 1,
    on_eval: OnEval | None = None,
    *,
    data: Any = None,
    resume: bool = False,
    drop_damaged_replay: bool = False,
) -> dict[str, Any]:
    """Train with the stock pipeline for `config`'s algorithm, and return the run's summary with its `run_dir`.

    `on_eval(row)` runs in the caller after each evaluation. It finishes the run by raising `StopTraining`.
    Any other exception fails the run, and is raised here.
    `data` takes the place of the config's, and may also be a dict of arrays.
    With `resume`, the run in the config's `run_dir` goes on, under its stored config with this one laid over it.
    """
    launch = Launch(workers, preload=PRELOAD)
    layer, sources = read_layer(config), data if isinstance(data, list | tuple) else [data]
    if all(isinstance(it, str | os.PathLike) for it in sources):  # a resume finds these in the stored config
        layer, data = layer | {"data": list(map(os.fspath, sources))}, None
    layers = [with_absolute_paths(layer)]
    if resume:
        if not isinstance(run_dir := layers[0].get("run_dir"), str):
            raise ConfigError("to resume, name the run's folder in the config's run_dir")
        launch.options.run_dir, launch.options.resume = run_dir, True
        launch.options.drop_damaged_replay = drop_damaged_replay
        launch.options.overrides = [(STORED, stored := stored_config(run_dir)), ("train", layers[0])]
        layers.insert(0, stored)
    # The algorithm's class checks the rest, on the nodes. A launcher has no use for torch, which that imports.
    given = dict(leaves(merged(*layers)))
    spelled(given.get("algo"))
    asks_to_stop = on_eval and partial(_asks_to_stop, on_eval)
    if workers == 1:
        with using_options(launch.options if resume else current_options()):
            summary = run_stock_pipeline(merged(*layers), asks_to_stop, data=data)
    else:
        from ding_like.framework.parallel.launcher import run_nodes

        env_id = str(given.get("env.id"))
        launch.script = any("__main__:" in str(value) for value in given.values())
        # An env that the caller registered, in a notebook say, is unknown to the nodes.
        spec = sys.modules["gymnasium"].registry.get(env_id) if "gymnasium" in sys.modules else None
        arguments = (merged(*layers), on_eval and call_launcher, spec, data)
        summary = run_nodes(launch, run_stock_pipeline, arguments, on_call=asks_to_stop)[0]
    return summary or {"status": "interrupted"}


def _asks_to_stop(on_eval: OnEval, row: dict[str, Any]) -> bool:
    try:
        on_eval(row)
    except StopTraining:
        return True
    return False


@ending_programs()
def run_stock_pipeline(
    config: Mapping[str, Any], asks_to_stop: OnEval | None = None, env_spec: Any = None, data: Any = None
) -> dict[str, Any] | None:
    # Imported here, since a launcher has no use for torch.
    import gymnasium

    from ding_like.data import Dataset
    from ding_like.entry.stock_middleware import learning_middleware
    from ding_like.framework import middleware
    from ding_like.learning.policy import policy_class

    if env_spec is not None:
        gymnasium.registry[env_spec.id] = env_spec
    current_options().stock = True
    cfg = compile_config(config)
    policy_class(cfg.algo)  # refused before any env is built
    ctx = OnlineRLContext() if cfg.max_train_iter is None else OfflineRLContext()

    # A middleware that the config names declares its fields on the global task.
    with (framework.task if cfg.use else Task()).start(ctx=ctx) as task:
        policy, pipeline = learning_middleware(cfg, None if data is None else Dataset(data))

        def report(row: dict[str, Any]) -> None:
            if asks_to_stop and row.keys() & {"eval/return", "eval/loss"} and asks_to_stop(row):
                task.finish = True

        pipeline += [middleware.CkptSaver(cfg, policy), middleware.online_logger(cfg, [report] if asks_to_stop else [])]
        for step in [*pipeline, middleware.termination_checker(cfg)]:
            task.use(step)
        return task.run()
