"""`ditask`'s flags. It imports nothing heavy, so that `--help` is quick."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ding_like import __version__

_Command = Callable[..., Any]


def _numbers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise ValueError(f"{text!r} is no list of whole numbers with commas between them")
    return [int(part) for part in text.split(",")]


_PACKAGE = click.option(
    "-p",
    "--package",
    type=click.Path(exists=True),
    default=".",
    metavar="DIR",
    help="The folder or zip that holds your modules. It wins over installed ones.  [default: .]",
)
_JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_SET = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set a config key to a YAML value. Repeatable."
)
_CONFIG = [
    click.option("--config", metavar="FILE", help="A YAML or JSON config, laid over the script's."),
    click.option("--init-from", metavar="RUN", help="Start from the policy of RUN, or of RUN:latest."),
    click.option("--data", multiple=True, metavar="PATH|ID", help="A Minari data set or an .npz file. Repeatable."),
    _SET,
]
_ENV = click.option("--env", metavar="ENV", help="A Gymnasium id, module:Id or module:callable, PettingZoo's too.")
_MINIMIZE = click.option("--minimize", is_flag=True, help="Lower is better, as it always is for a loss.")
_POLICY = [
    click.argument("run_dir"),
    click.option(
        "--which",
        type=click.Choice(["best", "latest"], case_sensitive=False),
        default="best",
        show_default=True,
        help="The checkpoint.",
    ),
    click.option(
        "--sample/--greedy", default=None, help="Draw actions as in training, or not.  [default: the run's eval.sample]"
    ),
    click.option("--model", metavar="MODULE:CALLABLE", help="Builds the module, if the run trained one of your own."),
    click.option("--encoder", metavar="MODULE:CALLABLE", help="The same for an encoder of your own."),
    _PACKAGE,
]
_SHARED = [
    _PACKAGE,
    click.option(
        "--parallel-workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="How many processes share the roles.  [default: 1]",
    ),
    click.option("--roles", metavar="LIST", help="Each node's roles, such as learner+evaluator,collector*3."),
    click.option(
        "--topology",
        type=click.Choice(["mesh", "star", "alone"], case_sensitive=False),
        default="mesh",
        show_default=True,
        help="Which nodes are linked: all, each to the first, or none.",
    ),
    click.option(
        "--protocol",
        type=click.Choice(["ipc", "tcp"], case_sensitive=False),
        help="[default: ipc, unless another flag needs tcp]",
    ),
    click.option("--address", metavar="HOST", help="Where the nodes listen.  [default: 127.0.0.1]"),
    click.option("--advertise", metavar="HOST", help="Where other hosts reach them, if that is not --address."),
    click.option(
        "--ports",
        type=_numbers,
        metavar="LIST",
        help="A port for each node, or one to count up from.  [default: free ones]",
    ),
    click.option("--attach-to", metavar="LIST", help="Other launchers' nodes to link to, as tcp://HOST:PORT."),
    click.option(
        "--node-ids", type=_numbers, metavar="LIST", help="An id for each node, or one to count up from.  [default: 0]"
    ),
    click.option(
        "--world-size", type=click.IntRange(min=1), metavar="N", help="How many nodes several launchers have in all."
    ),
    click.option(
        "--platform",
        type=click.Choice(["ray", "slurm", "k8s"], case_sensitive=False),
        help="The cluster engine that places them.",
    ),
    click.option("--platform-spec", metavar="JSON|FILE", help="Each rank's flags, or on Ray each role's resources."),
    click.option("--labels", metavar="LIST", help="Added to task.labels."),
    click.option("--elastic", is_flag=True, help="Let collectors join and leave while it runs. See `ditask join`."),
    click.option("--auto-recover", is_flag=True, help="Replace a lost node, or go on from the last checkpoint."),
    click.option(
        "--max-retries",
        type=click.IntRange(min=0),
        metavar="N",
        help="How often.  [default: 10; without tags, no limit]",
    ),
    click.option(
        "--start-timeout",
        type=float,
        metavar="SECONDS",
        help="How long nodes wait for one another to start.  [default: 120]",
    ),
    click.option(
        "--heartbeat-timeout", type=float, metavar="SECONDS", help="How long a node may be frozen.  [default: 30]"
    ),
    click.option("--no-timeouts", is_flag=True, help="Switch all time-outs off, for a debugger."),
    # Taken so that DI-engine's command lines work, or are refused by name.
    click.option("--mq-type", default="nng", hidden=True),
    click.option("--redis-host", "--redis-port", "redis", hidden=True),
    click.option("--startup-interval", "--local_rank", "unneeded", hidden=True, expose_value=False),
    click.option("--plan", is_flag=True, help="Print who would run what and what would travel, and run nothing."),
    click.option("--run-dir", metavar="DIR", help="Where the run is kept.  [default: a new folder under runs/]"),
    click.option("--resume", is_flag=True, help="Go on with the run in --run-dir, from its last checkpoint."),
    click.option("--drop-damaged-replay", is_flag=True, help="With --resume, go on without damaged replay files."),
    click.option("--profile", is_flag=True, help="At the end, print each middleware's share of each node's time."),
    *_CONFIG,
    click.option("--seed", type=int, metavar="N", help="The run's seed."),
]


def _flags(options: list[Any]) -> Callable[[_Command], _Command]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


@click.group(
    invoke_without_command=True,
    no_args_is_help=True,
    subcommand_metavar="[COMMAND]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "-m", "--main", "main_name", metavar="MODULE.FUNC", help="The function that builds and runs your pipeline."
)
@_flags(_SHARED)
@click.version_option(__version__, "-v", "--version", prog_name="ditask")
@click.pass_context
def main(context: click.Context, /, main_name: str | None, **flags: Any) -> None:
    """Run a ding_like pipeline on one process or several.

    \b
    ditask --package . --main ppo.main --parallel-workers 4       your own pipeline
    ditask train ppo --env CartPole-v1                            a stock pipeline
    ditask sweep ppo --env Pendulum-v1 --vary learn.epochs=4,10   settings compared over seeds
    ditask board runs                                             how it is all going
    """
    # Until the run has its own handlers, click would turn Ctrl-C into exit code 1.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda signum, frame: os._exit(128 + signum))
    if context.invoked_subcommand is not None:
        for parameter in context.command.params:
            if context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE:
                fix = "leave it out" if parameter.name == "main_name" else "put it after the command"
                raise click.UsageError(f"{parameter.opts[-1]} stands before `{context.invoked_subcommand}`: {fix}.")
        return
    if main_name is None:
        raise click.UsageError("Name your pipeline with --main MODULE.FUNC, or use `ditask train ALGO --env ENV`.")
    from ding_like.entry.commands import run_main

    context.exit(run_main(main_name, flags))


@main.command()
@click.argument("algo", required=False)
@_ENV
@_flags(_SHARED)
@click.pass_context
def train(context: click.Context, /, algo: str | None, env: str | None, **flags: Any) -> None:
    """Train ALGO with its stock pipeline.

    ALGO is ppo, a2c, impala, pqn, dqn, qrdqn, rainbow, sac, tqc, crossq, td3 or module:Class.
    An env with several agents takes any of them, and also mappo or qmix.
    bc, td3bc and iql learn from --data alone, and need no env.

    With --resume or --config, ALGO and --env may be left out.
    """
    from ding_like.entry.commands import run_train

    context.exit(run_train(algo, env, flags))


@main.command()
@click.argument("algo", required=False)
@_ENV
@click.option("-m", "--main", metavar="MODULE.FUNC", help="Your own pipeline, in place of ALGO and --env.")
@click.option("-p", "--package", type=click.Path(exists=True), metavar="DIR", help="Holds your modules.  [default: .]")
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="YAML values, or with --trials LOW..HIGH. Repeatable.")
@click.option("--seeds", type=click.IntRange(min=1), metavar="N", help="Runs of each setting.  [default: 5]")
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="The first of them.  [default: 0]")
@click.option("--trials", type=click.IntRange(min=1), metavar="N", help="Search with so many runs, in place of a grid.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Runs at a time.  [default: one for each core]")
@click.option("--metric", metavar="NAME", help="What to compare.  [default: eval/return]")
@_MINIMIZE
@click.option("--sweep-dir", metavar="DIR", help="Where the runs are kept.  [default: a new folder under runs/]")
@click.option("--resume", is_flag=True, help="Go on with the sweep in --sweep-dir. --seeds and --trials may rise.")
@click.option("--platform", type=click.Choice(["ray"], case_sensitive=False), help="Spread the runs over a cluster.")
@click.option("--platform-spec", metavar="JSON|FILE", help="Each run's resources, as those of the role learner.")
@_flags(_CONFIG)
@click.pass_context
def sweep(context: click.Context, /, algo: str | None, env: str | None, **flags: Any) -> None:
    """Train on several seeds and settings, and compare the results.

    \b
    ditask sweep ppo --env Pendulum-v1 --vary learn.epochs=4,10 --seeds 5                  a grid
    ditask sweep ppo --env Pendulum-v1 --vary learn.learning_rate=1e-5..1e-2 --trials 30   a search
    """
    from ding_like.entry.sweep.command import run_sweep

    context.exit(run_sweep(algo, env, flags))


@main.command()
@click.argument("dirs", metavar="DIR...", nargs=-1, required=True)
@click.option("--metric", default="eval/return", show_default=True, metavar="NAME", help="What to compare.")
@_MINIMIZE
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the groups.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a line of CSV for each group.")
def compare(**flags: Any) -> None:
    """Group the runs in these folders by their settings, and say which group is better, and how surely."""
    _show("compare", **flags)


@main.command()
@click.argument("folder", metavar="DIR", default="runs")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: a free one]")
def board(**flags: Any) -> None:
    """Serve a live web page of the runs and sweeps in DIR, by default runs, to this host alone."""
    _show("board.server", **flags)


@main.command()
@click.argument("run_address", metavar="tcp://HOST:PORT")
@click.option("--parallel-workers", type=click.IntRange(min=1), default=1, metavar="N", help="[default: 1]")
@click.option("--address", metavar="HOST", help="Where they listen.  [default: the address that leads to the run]")
@click.option("--advertise", metavar="HOST", help="Where the run reaches them, if that is not --address.")
@click.option("--ports", type=_numbers, metavar="LIST", help="A port for each, or one to count up from.")
@click.option("--labels", metavar="LIST", help="Added to task.labels.")
@click.option("--start-timeout", type=float, metavar="SECONDS", help="How long to wait for the run.  [default: 120]")
@click.option("--heartbeat-timeout", type=float, metavar="SECONDS", help="How long it may be silent.  [default: 30]")
@click.pass_context
def join(context: click.Context, /, run_address: str, **flags: Any) -> None:
    """Add collectors to a running job that has --elastic. They get its config and code, and may leave at any time."""
    from ding_like.entry.commands import run_join

    context.exit(run_join(run_address, flags))


@main.command("eval")
@_flags(_POLICY)
@click.option("--episodes", type=click.IntRange(min=1), metavar="N", help="[default: the run's eval.episodes]")
@click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="For other episodes than the run's evaluator had."
)
@click.option("--env", metavar="ENV", help="In place of the run's env.id.")
@click.option("--against", metavar="PLAYER", help="Play matches against random, module:function, RUN or RUN:latest.")
@_SET
@click.option("--video", is_flag=True, help="Also record one episode, as RUN_DIR/video.mp4.")
@_JSON
def evaluate(**flags: Any) -> None:
    """Play episodes with a run's policy, and print the mean return."""
    _show("evaluation", needs_torch=True, **flags)


@main.command()
@_flags(_POLICY)
@click.option("-o", "--output", metavar="FILE", help="[default: RUN_DIR/policy.onnx]")
@click.option("--policy", metavar="NAME", help="One of several agents' policies.  [default: a file for each]")
def export(**flags: Any) -> None:
    """Write a run's policy as ONNX, from raw observations to the env's actions."""
    _show("export", needs_torch=True, **flags)


@main.command()
@_flags(_POLICY)
@click.option("--episodes", type=click.IntRange(min=1), required=True, metavar="N")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new folder.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For other episodes.")
@click.option("--env", metavar="ENV", help="In place of the run's env.id.")
@_SET
def record(**flags: Any) -> None:
    """Write episodes of a run's policy as a Minari data set."""
    _show("recording", needs_torch=True, **flags)


@main.command()
@click.argument("run_dirs", metavar="DIR...", nargs=-1, required=True)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Repeatable.  [default: the returns]")
@click.option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf.  [default: curves.png in the first DIR]")
def plot(**flags: Any) -> None:
    """Draw the learning curves of the runs in these folders. Runs that differ only in their seed become one band."""
    _show("plot", **flags)


@main.command()
@click.argument("run_dir")
@_JSON
def status(**flags: Any) -> None:
    """Show how far a live or finished run is, and what each node does."""
    _show("status", **flags)


def _show(module: str, package: str | None = None, needs_torch: bool = False, **flags: Any) -> None:
    """Print what that module's `command` gives."""
    from ding_like.entry.exits import exit_code

    def command() -> None:
        if needs_torch:
            import_module("ding_like.entry.preloading")
        if package is not None:
            sys.path.insert(0, str(Path(package).resolve()))
        with redirect_stdout(sys.stderr):  # what an env prints must not get into the JSON
            text = import_module(f"ding_like.entry.{module}").command(**flags)
        print(text)

    sys.exit(exit_code(command))
