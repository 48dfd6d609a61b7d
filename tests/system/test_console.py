"""A run does not depend on its console, and a console that works gets everything."""

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from tests.long_runs import assert_saved, goes_on, launched, light, stock
from tests.support import read_json, run, until

pytestmark = pytest.mark.slow

NOISY = """
import subprocess
print("python" * 500)
os.write(2, b"descriptor" * 500 + b"\\n")
if ctx.total_step % 20 == 0:
    subprocess.run(["echo", "program"], check=True)
"""
PRINTING_ENV = """
import os
from tests.toys import Counting

class Env(Counting):
    def step(self, action):
        print("python", flush=True)
        os.write(2, b"descriptor\\n")
        return super().step(action)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_saves_though_it_has_ended_the_reader(workers):
    Path("printing.py").write_text(PRINTING_ENV)
    command = stock("train", workers, env={"id": "printing:Env", "num": 2, "eval_num": 1, "manager": "subprocess"})
    with launched(command, stdout=PIPE, stderr=STDOUT) as process:
        assert any(b"steps" in line for line in process.stdout)
        process.stdout.close()
        goes_on(process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert_saved()
    assert "rebuilt" not in "".join(path.read_text() for path in Path("run/logs").iterdir())


@pytest.mark.parametrize("redirection", [">&- 2>&-", "<&- >&- 2>&-", ">/dev/full 2>&1"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_without_a_console_finishes_and_has_its_logs(redirection, workers):
    with launched(light(workers, NOISY, ditask=workers == 1), f'exec "$@" {redirection}') as process:
        goes_on(process)
        Path("finish").touch()
        assert process.wait(30) == 0
    assert read_json("run/summary.json")["status"] == "finished"
    assert "python" in Path(f"run/logs/node-{workers - 1}.log").read_text()
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"descriptor" in path.read_bytes()]


def test_a_failure_keeps_its_exit_code_without_a_console():
    with launched(light(1, "raise ValueError('the cause')", ditask=True), 'exec "$@" >/dev/full 2>&1') as process:
        assert process.wait(30) == 1
    assert "the cause" in Path("run/logs/node-0.log").read_text()


@pytest.mark.parametrize("console", ["pipe", "terminal"])
def test_a_console_that_nobody_reads_holds_neither_the_run_nor_its_end(console):
    ours, theirs = os.pipe() if console == "pipe" else os.openpty()
    with launched(light(1, NOISY, ditask=True), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        goes_on(process, by=20_000)  # by then it has printed some MB
        process.terminate()
        assert process.wait(30) == 143
    assert_saved()
    with open(ours, "rb") as late:  # noqa: PTH123
        assert console == "terminal" or b"Stopping." in late.read()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_terminal_that_hangs_up_does_not_end_a_run(workers):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    code = f"assert sys.stderr.isatty() and os.get_terminal_size(1) == (97, 31)\n{NOISY}"
    with launched(light(workers, code), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        assert os.read(ours, 1)
        os.close(ours)
        goes_on(process)
        Path("finish").touch()
        assert process.wait(30) == 0


def test_a_working_console_gets_everything_in_order_even_from_a_crash():
    code = """
import ctypes
for number in range(30_000):
    print(number, flush=True) if number % 2 else os.write(2, b"%d\\n" % number)
ctypes.PyDLL(None).write(1, b"." * 2**20, 2**20)  # with the GIL
ctypes.string_at(0)
"""
    with launched(light(1, code, ditask=True), stdout=PIPE, stderr=STDOUT, text=True) as process:
        shown = process.communicate(timeout=30)[0]
    assert shown.startswith("".join(f"{number}\n" for number in range(30_000)) + "." * 2**20 + "Fatal Python error")


def test_pdb_works_on_a_terminal():
    ours, theirs = os.openpty()
    shown = bytearray()

    def expect(text):
        until(lambda: shown.extend(os.read(ours, 4096)) or text in shown)

    command = light(1, "pathlib.Path('finish').touch(); breakpoint(); pass", ditask=True)
    with launched(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        expect(b"(Pdb) ")
        os.write(ours, b"p 6 * 7000\n")
        expect(b"42000\r\n")
        os.write(ours, b"c\n")
        assert process.wait(30) == 0
    os.close(ours)
    os.close(theirs)


PUTS_BACK = """
import os, signal, sys, light, psutil

def state():
    files = {name: os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    handlers = [signal.getsignal(signum) for signum in signal.Signals]
    limits = open("/proc/self/limits").read()
    return files, handlers, limits, sys.stdout, sys.stderr, dict(os.environ), psutil.Process().children()

before = state()
light.main()
assert state() == before, (state(), before)
"""


@pytest.mark.parametrize("redirection", ["", ">&-"])
def test_a_library_call_puts_everything_back(redirection):
    light(1, "print('hello')")
    Path("finish").touch()
    done = run("sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", PUTS_BACK)
    assert done.stdout == ("" if redirection else "hello\n")


def test_a_process_that_was_started_during_a_run_can_still_print_after_it():
    light(1, "import subprocess; sys.cat = subprocess.Popen(['cat'], stdin=subprocess.PIPE)")
    Path("finish").touch()
    script = "import light, sys; light.main(); sys.cat.communicate(b'later'); sys.exit(sys.cat.returncode)"
    with launched([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert (process.communicate(timeout=30)[0], process.returncode) == (b"later", 0)
