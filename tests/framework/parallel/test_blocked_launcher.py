"""A launcher whose run folder, callback or console blocks. A pipe that nobody reads stands for a dead file system."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from ding_like.framework.parallel import keeper
from ding_like.framework.parallel.alarm import Alarm
from tests.framework.parallel.hosts.test_launchers import pair
from tests.support import read_json, started

SCRIPT = """
import json, sys, threading
from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.parallel import keeper, launcher, line
from ding_like.framework.parallel.launch import Launch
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
        launcher.run_nodes(Launch(1), line.call_launcher, [None], on_call=callback)
    keeper.CLOSING_GRACE_S = keeper.GRACE_S = 0.5
    keeper.open_log = lambda *_: open("dead", "w")
    Parallel.runner(**json.loads(sys.argv[1]))(main, json.loads(sys.argv[2]))
"""


@pytest.fixture(autouse=True)
def script():
    Path("script.py").write_text(SCRIPT)
    os.mkfifo("dead")


def launchers(steps, **first):
    return [started(sys.executable, "script.py", json.dumps(flags), steps) for flags in pair(first=first)]


@pytest.mark.parametrize(("roles", "keeps"), [("learner,collector*2", 0), ("collector,learner,collector", 1)])
def test_a_write_that_hangs_does_not_hold_a_finished_run(roles, keeps):
    head, tail = launchers(3, roles=roles)
    with head as first, tail as second:
        said = [launcher.communicate(timeout=60)[1] for launcher in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), said
    assert "has hung for 0.5 s" in said[keeps]
    assert read_json("run/summary.json")["status"] == "finished"


def test_a_write_that_hangs_does_not_hold_a_signal():
    head, tail = launchers("null")
    with head as first, tail as second:
        assert first.stdout.readline() == "running\n"
        first.terminate()
        said = [launcher.communicate(timeout=60)[1] for launcher in (first, second)]
    assert (first.returncode, second.returncode) == (-signal.SIGTERM, -signal.SIGTERM), said
    assert "has hung" in said[0]


def test_a_second_signal_ends_a_callback_that_blocks():
    with started(sys.executable, "script.py", "callback") as process:
        assert process.stdout.readline() == "running\n"
        for _ in range(100):  # nothing shows that the first has been heard, and one soon after it is its echo
            process.terminate()
            time.sleep(0.3)
            if process.poll() is not None:
                break
        process.communicate(timeout=1)
    assert process.returncode == -signal.SIGTERM


def test_slow_writes_are_all_waited_for_and_keep_their_order(monkeypatch, caplog):
    def write(run_dir, node, kind, value):
        assert turns.acquire(timeout=30)
        written.append(value)

    def join(timeout):
        """Each wait sees one write through."""
        before = slow._written
        turns.release()
        while slow._written == before and slow._thread.is_alive():
            real_join(0.01)

    turns, written = threading.Semaphore(0), []
    monkeypatch.setattr(keeper, "_write", write)
    slow = keeper.Keeper(alarm := Alarm())
    for number in range(30):
        slow.keep("run", 1, "log", number)
    real_join, slow._thread.join = slow._thread.join, join
    slow.close()
    alarm.close()
    assert (written, caplog.text) == (list(range(30)), "")
