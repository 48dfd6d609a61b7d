"""Calls a user's `main`, or the stock pipeline, in a process of our own."""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from ding_like.entry.stock import run_stock_pipeline
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.exit_reports import explain
from ding_like.framework.parallel.launch.recovery import run_with_retries
from ding_like.run.logs import logging_node
from ding_like.run.options import RunOptions, using_options
from ding_like.system.env_programs import ending_programs, marking
from ding_like.system.import_by_name import find_callable


def run_here(main: Callable[[], object], options: RunOptions, notice: str | None = None) -> None:
    marking.keep_until_exit()
    with ending_programs(), using_options(options), logging_node() as log:
        try:
            if notice:
                logging.getLogger("ding_like").warning(notice)
            run_with_retries(main)
        except Exception as error:
            log.note(f"failed: {explain(error)}")
            raise


def in_package(package: Path, main: Callable[[], object]) -> None:
    """On a node, make the package importable, set up logging and call `main`."""
    sys.path.insert(0, str(package.absolute()))
    log_to_console()
    main()


def log_to_console() -> None:
    logger = logging.getLogger("ding_like")
    logger.handlers[:] = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def call_stock(config: Mapping[str, Any]) -> None:
    import_module("ding_like.entry.preloading")
    run_stock_pipeline(config)


def checked_main_name(name: str) -> str:
    name = name.replace(":", ".")  # as an env is named
    if "." not in name.strip(".") or name.endswith(".py"):
        raise UsageError(f"--main takes MODULE.FUNC, such as {Path(name).stem or 'ppo'}.main, but got {name!r}")
    return name


def call_main(name: str) -> None:
    module, _, function = name.rpartition(".")
    main = find_callable(module, function, f"--main {name}")
    try:
        inspect.signature(main).bind()
    except TypeError as error:
        raise UsageError(f"--main {name} must be callable without arguments: {error}") from None
    main()
