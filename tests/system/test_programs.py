"""No program that a run has started outlives it, and no other program is touched."""

import os
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from tests.long_runs import goes_on, launched, light, stock
from tests.support import run, until

STARTS = """
import multiprocessing, os, subprocess, time

def start_programs():
    plain = subprocess.Popen(["sleep", "100"])
    hidden = subprocess.Popen(["sleep", "100"], env={}, start_new_session=True)
    orphan = subprocess.check_output("setsid sleep 100 >/dev/null 2>&1 & echo $!", shell=True)
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
    fork.start()
    with open("programs", "a") as file:
        print(plain.pid, hidden.pid, int(orphan), fork.pid, file=file)
"""
FORGETFUL_ENV = """
from starts import start_programs
from tests.toys import Counting

class Env(Counting):
    has_stepped = False

    def __init__(self):
        super().__init__()
        start_programs()

    def step(self, action):
        if not self.has_stepped:
            self.has_stepped = True
            start_programs()
        return super().step(action)
"""
ENV = {"id": "forgetful:Env", "num": 2, "eval_num": 1, "manager": "base"}
ONCE = "import starts; ctx.total_step or starts.start_programs()"


def living():
    found = []
    for pid in Path("programs").read_text().split():
        with suppress(psutil.NoSuchProcess):
            found += [process] if (process := psutil.Process(int(pid))).status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.fixture(autouse=True)
def programs():
    Path("starts.py").write_text(STARTS)
    Path("forgetful.py").write_text(FORGETFUL_ENV)
    Path("programs").touch()
    yield
    for process in living():
        process.kill()


@pytest.mark.parametrize("way", ["train", "script"])
@pytest.mark.slow
def test_the_envs_programs_end_with_a_killed_process(way):
    with launched(stock(way, 1, env=ENV)) as process:
        goes_on(process)
        assert len(living()) >= 4 * (4 + 2)  # four envs are built, with the probe's, and two have stepped
        process.kill()
        until(lambda: not living(), 15)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_forgotten_programs_end_with_a_finished_run(workers):
    Path("finish").touch()
    ends_its_fork = "; starts.multiprocessing.active_children()[0].kill()"
    with launched(light(workers, ONCE + ends_its_fork, ditask=workers == 1)) as process:
        assert process.wait(30) == 0
        assert (len(Path("programs").read_text().split()), living()) == (4, [])


USERS_OWN = """
import concurrent.futures, json, subprocess, ding_like, psutil
from tests.system.test_programs import living

def start():
    own.append(subprocess.Popen(["sleep", "100"]))

def on_eval(row):
    start()

own, thread = [], concurrent.futures.ThreadPoolExecutor(1)
thread.submit(start).result()
import forgetful
step = forgetful.Env.step
forgetful.Env.step = lambda env, action: (env.has_stepped or thread.submit(start).result(), step(env, action))[1]
ding_like.train(json.load(open("long.json")), on_eval=on_eval)
print(len(own) > 4, living(), [child for child in own if child.poll() is not None])
for child in own:
    child.kill()
"""


@pytest.mark.slow
def test_a_library_call_ends_the_envs_programs_and_none_of_the_users():
    stock("library", 1, env=ENV, max_env_step=256)
    assert run(sys.executable, "-c", USERS_OWN).stdout == "True [] []\n"
    assert Path("programs").read_text()


def in_shared_memory(processes):
    """The names under /dev/shm that these processes use. Other tests make some too."""
    maps = [Path(f"/proc/{process.pid}/maps").read_text().splitlines() for process in processes]
    inodes = {int(line.split()[4]) for lines in maps for line in lines if "/dev/shm/" in line}
    return [Path(entry) for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_kill_while_the_nodes_start_leaves_no_semaphore(kill):
    command = light(2)
    stops = "import os, time\nif __name__ != '__main__':\n    os.write(1, b'importing\\n')\n    time.sleep(100)\n"
    Path("light.py").write_text(stops + Path("light.py").read_text())
    with launched(command, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline() == b"importing\n"
        names = in_shared_memory([process])
        kill(process.pid, signal.SIGKILL)
        said = process.communicate(timeout=30)[1]
    assert names
    assert [name for name in names if name.exists()] == []
    # Python's fork server reports a node whose start the kill has cut short.
    assert not said or b"multiprocessing/forkserver.py" in said.splitlines()[1]


DIES_IN_SEM_OPEN = """
import _multiprocessing, os, sys, light

def die(*args):
    open(sys.argv[1], "x")  # what glibc has made by then
    os.kill(os.getpid(), 9)

_multiprocessing.SemLock = die
light.Parallel.runner(2)(light.main)
"""


def test_a_kill_inside_the_making_of_a_semaphore_leaves_no_draft():
    light(2)
    draft = Path(f"/dev/shm/sem.{secrets.token_hex(3)}")
    with launched([sys.executable, "-c", "import multiprocessing.synchronize" + DIES_IN_SEM_OPEN, draft]) as process:
        assert process.wait(30) == -9
    assert not draft.exists()


SHARES = """
from multiprocessing.shared_memory import SharedMemory
from tests.toys import Counting

def share():
    memory = SharedMemory(create=True, size=64)
    with open("shared", "a") as file:
        print(memory.name, file=file)

class Env(Counting):
    def __init__(self):
        super().__init__()
        share()
"""


@pytest.mark.parametrize("where", ["node", "env worker"])
@pytest.mark.slow
def test_shared_memory_does_not_outlive_the_killed_process_that_made_it(where):
    Path("shares.py").write_text(SHARES)
    if where == "node":
        command = light(2, "import shares; shares.share(); os.kill(os.getpid(), 9)")
    else:
        command = stock("train", 1, env={**ENV, "id": "shares:Env", "manager": "subprocess"})
    with launched(command) as process:
        if where == "env worker":
            goes_on(process)
            process.kill()
        assert process.wait(30) != 0
    names = Path("shared").read_text().split()
    assert names
    assert [name for name in names if Path("/dev/shm", name).exists()] == []
