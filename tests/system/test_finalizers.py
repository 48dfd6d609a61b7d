import re
import sys
from pathlib import Path

import pytest

from tests.support import DITASK, run

SIGNALLED_IN_A_FINALIZER = """
import os, signal, threading, weakref
import cffi
from ding_like.framework import task

def signalled(*_):
    signal.raise_signal(signal.SIGTERM)

class Signalled:
    __del__ = signalled

class Harmless:
    def __del__(self):
        pass

def in_del():
    Signalled()

def in_del_before_another():
    [Harmless(), Signalled()]

def in_weakref():
    weakref.finalize(Harmless(), signalled)

def in_cffi():  # as pynng's are
    ffi = cffi.FFI()
    ffi.gc(ffi.new("int *"), signalled)

def main():
    globals()[os.environ["FINALIZER"]]()
    threading.Event().wait()

def in_a_task():
    def learn(ctx):
        with task._interrupts.abandonable():
            main()

    with task.start():
        task.use(learn).run()
"""


@pytest.mark.parametrize(
    ("finalizer", "main", "flags"),
    [
        ("in_del", "main", []),
        ("in_del_before_another", "main", []),
        ("in_weakref", "in_a_task", []),
        ("in_cffi", "main", ["--node-ids=0"]),
    ],
)
@pytest.mark.slow
def test_a_signal_that_lands_in_a_finalizer_ends_the_run(finalizer, main, flags):
    Path("own.py").write_text(SIGNALLED_IN_A_FINALIZER)
    Path("torch.py").write_text("raise ImportError('not needed here')")
    done = run(DITASK, "-m", f"own.{main}", *flags, env={"FINALIZER": finalizer}, code=143, timeout=30)
    assert "Exception ignored" not in done.stderr


AFTERWARDS = """
import os, signal, sys, threading, time
from ding_like.system.interrupts import Interrupted, raise_interrupted

class Signalled:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

class Broken:
    def __del__(self):
        1 / 0

class Slow:
    def __del__(self):
        time.sleep(100)

def ends_a_with_block():
    doomed = Signalled()
    with lock:
        del doomed

def then_takes_a_held_lock():
    with lock:
        Signalled()
        with lock:
            pass

def then_sleeps():
    Signalled()
    time.sleep(100)

def then_spins():
    Signalled()
    while True:
        pass

def then_calls():
    Signalled()
    (lambda: os._exit(1))()

def beside_another_dropped_error():
    [Broken(), Signalled(), Broken()]
    time.sleep(100)

def before_thousands_more():
    try:
        [*[Slow() for _ in range(20_000)], Signalled()]
        time.sleep(100)
    finally:
        assert len(sys._current_frames()) <= 3

signal.signal(signal.SIGTERM, raise_interrupted)
for name in sys.argv[1:]:
    lock = threading.Lock()
    try:
        globals()[name]()
    except Interrupted:
        print(name, lock.locked())
"""


@pytest.mark.parametrize("prelude", ["", "import signal; signal.signal(signal.SIGURG, signal.SIG_IGN)"])
def test_it_is_raised_once_and_where_any_signal_may_be(prelude):
    cases = re.findall(r"^def (\w+)", AFTERWARDS, re.MULTILINE)
    done = run(sys.executable, "-c", prelude + AFTERWARDS, *cases, timeout=30)
    assert done.stdout.splitlines() == [f"{case} False" for case in cases]
    assert "Interrupted" not in done.stderr


def test_other_errors_in_finalizers_are_still_printed_and_dropped():
    script = """
import contextlib
from ding_like.system.interrupts import raise_interrupted

with contextlib.suppress(KeyboardInterrupt):
    raise_interrupted(2, None)
type("Broken", (), {"__del__": lambda self: 1 / 0})()
print("went on")
"""
    done = run(sys.executable, "-c", script)
    assert (done.stdout, "ZeroDivisionError" in done.stderr) == ("went on\n", True)
