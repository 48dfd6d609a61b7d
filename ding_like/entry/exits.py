"""The exit code that comes of a command."""

import faulthandler
import signal
import sys
from collections.abc import Callable

from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.exit_reports import explain
from ding_like.system.interrupts import Interrupted, asked_to_stop, raise_interrupted
from ding_like.system.signals import REPEATING, handling_signals


def exit_code(command: Callable[[], object]) -> int:
    if sys.stderr is not None:
        faulthandler.enable()
    try:
        with handling_signals(raise_interrupted):
            command()
    except Interrupted as interrupt:
        return 128 + interrupt.signum
    except Exception as error:
        if signum := asked_to_stop():  # an import can turn the interrupt into another error
            return 128 + signum
        print(f"ditask: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        for signum in REPEATING:  # the outcome stands, though Python takes a while to exit
            signal.signal(signum, signal.SIG_IGN)
    return 0
