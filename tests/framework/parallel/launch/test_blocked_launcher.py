"""A launcher whose run folder or callback blocks. A pipe that nobody reads stands for a dead file system."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from ding_like.framework.parallel.launch import folder_writer
from ding_like.system.signal_wakeup import SignalWakeup
from tests.framework.parallel.hosts.test_launchers import pair
from tests.support import read_json, started

pytestmark = pytest.mark.slow

LEADS = [("learner,collector*2", 0), ("collector,learner,collector", 1)]
"""Roles, and the launcher that then has the run folder."""
SCRIPT = """
import json, sys, threading
from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.parallel.launch import folder_writer
from ding_like.framework.parallel import launcher
from ding_like.framework.parallel.launch import control_pipe
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.run.options import current_options

def main(steps):
    current_options().run_dir = "run"
    with task.start():
        task.use(tag(Role.LEARNER)(lambda ctx: ctx.total_step == 2 and print("running", flush=True)))
        task.use(tag(Role.COLLECTOR)(lambda ctx: None))
        task.run(steps)

def callback(_):
    print("running", flush=True)
    threading.Event().wait()

if __name__ == "__main__":
    if sys.argv[1] == "callback":
        launcher.run_nodes(Launch(1), control_pipe.call_launcher, [None], on_call=callback)
    folder_writer.CLOSING_GRACE_S = folder_writer.GRACE_S = 0.5
    folder_writer.open_log = lambda *_: open("dead", "w")
    Parallel.runner(**json.loads(sys.argv[1]))(main, json.loads(sys.argv[2]))
"""


@pytest.fixture(autouse=True)
def script():
    Path("script.py").write_text(SCRIPT)
    os.mkfifo("dead")


def launchers(steps, **first):
    return [started(sys.executable, "script.py", json.dumps(flags), steps) for flags in pair(first=first)]


@pytest.mark.parametrize(("roles", "leads"), LEADS)
def test_a_write_that_hangs_does_not_hold_a_finished_run(roles, leads):
    head, tail = launchers(3, roles=roles)
    with head as first, tail as second:
        said = [launcher.communicate(timeout=60)[1] for launcher in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), said
    assert "has hung for 0.5 s" in said[leads]
    assert read_json("run/summary.json")["status"] == "finished"


def test_a_write_that_hangs_does_not_hold_a_signal():
    head, tail = launchers("null")
    with head as first, tail as second:
        assert first.stdout.readline() == "running\n"
        first.terminate()
        said = [launcher.communicate(timeout=60)[1] for launcher in (first, second)]
    assert (first.returncode, second.returncode) == (-signal.SIGTERM, -signal.SIGTERM), said
    assert "has hung" in said[0]


def signal_until_it_ends(process):
    for _ in range(100):  # nothing may show that the first has been heard, and one soon after it is its echo
        process.terminate()
        time.sleep(0.3)
        if process.poll() is not None:
            break
    assert process.returncode == -signal.SIGTERM
    process.communicate(timeout=30)


def test_a_second_signal_ends_a_callback_that_blocks():
    with started(sys.executable, "script.py", "callback") as process:
        assert process.stdout.readline() == "running\n"
        signal_until_it_ends(process)


@pytest.mark.parametrize(("roles", "leads"), LEADS)
def test_a_second_signal_to_a_joined_launcher_marks_the_run_interrupted(roles, leads):
    patient = "from ding_like.framework.parallel.hosts import agent; agent.GRACE_S = 20"
    Path("script.py").write_text(patient + SCRIPT.replace('print("running", flush=True)))', "callback(ctx)))"))
    Path("dead").unlink()
    head, tail = launchers("null", roles=roles)
    with head as first, tail as second:
        assert (first, second)[leads].stdout.readline() == "running\n"
        signal_until_it_ends(second)
        said = first.communicate(timeout=30)[1]
    assert first.returncode == -signal.SIGTERM, said
    assert read_json("run/summary.json")["status"] == "interrupted"


def test_a_second_signal_ends_a_joined_launcher_though_the_first_does_not_answer():
    head, tail = launchers("null")
    with head as first, tail as second:
        assert first.stdout.readline() == "running\n"
        first.send_signal(signal.SIGSTOP)
        signal_until_it_ends(second)
        first.send_signal(signal.SIGCONT)
        first.communicate(timeout=30)


def test_what_waits_behind_a_slow_write_is_written_at_one_go(monkeypatch):
    def slowly(*args):
        writes.append(args[1:])
        began.set()
        assert all_given.wait(30)

    began, all_given, writes = threading.Event(), threading.Event(), []
    monkeypatch.setattr(folder_writer, "_write", slowly)
    with closing(SignalWakeup()) as wakeup, closing(folder_writer.FolderWriter(wakeup)) as slow:
        slow.keep("run", 1, "log", "a")
        assert began.wait(30)
        for entry in [(1, "log", "b"), (2, "log", "c"), (1, "log", "d"), (0, "mark", "failed")]:
            slow.keep("run", *entry)
        all_given.set()
    assert writes == [(1, "log", ["a"]), (0, "mark", ["failed"]), (1, "log", ["b", "d"]), (2, "log", ["c"])]
