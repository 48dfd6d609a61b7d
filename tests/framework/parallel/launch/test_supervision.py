"""Slow, frozen, stuck and killed processes. A sleep here is the fault under test, never a wait for readiness."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import run_kernel

from ding_like.errors import NodeError
from ding_like.framework import Parallel, tag, task
from ding_like.framework.parallel.transport import router
from tests.support import DITASK, ROOT, ditask, read_json, short, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_nodes")]


def two_roles(learn, collect, steps=1):
    with task.start():
        task.use(tag("collector", writes="batch")(collect)).use(tag("learner", reads="batch")(learn))
        return task.run(steps)


def test_the_run_goes_on_at_once_when_a_late_learner_is_there():
    def main():
        time.sleep(8 * (task.router.node_id == 0))
        began = time.monotonic()
        two_roles(lambda ctx: None, lambda ctx: None)
        return time.monotonic() - began

    assert Parallel.runner(4, heartbeat_timeout=3)(main)[0] < 2


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_busy_learner_is_not_declared_dead(holds_the_gil):
    def learn(ctx):
        began, size = time.monotonic(), 10**6
        while holds_the_gil and time.monotonic() - began < 3:
            began, size = time.monotonic(), size * 3
            sum(range(size))
        time.sleep(3 * (not holds_the_gil))

    assert Parallel.runner(2, heartbeat_timeout=1)(two_roles, learn, lambda ctx: None)[0]["status"] == "finished"


@pytest.mark.parametrize("how", ["stopped", "stuck with the GIL"])
def test_a_frozen_node_is_named(how):
    def collect(ctx):
        os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else ctypes.PyDLL(None).sleep(1000)

    with pytest.raises(
        NodeError, match=r"node 1 \(collector\) .* for 1 s. It is in the middleware collect.*--heartbeat"
    ):
        Parallel.runner(2, heartbeat_timeout=1)(two_roles, lambda ctx: None, collect)


STUCK = """
import sys, threading
from ding_like.framework import tag, task

@tag("collector", writes="batch")
def collect(ctx):
    print("collecting", file=sys.stderr)
    threading.Event().wait()

@tag("learner", reads="batch")
def learn(ctx):
    print("learning", flush=True)
    threading.Event().wait()

def collector():
    with task.start():
        task.use(collect).use(learn).run()

def learner():
    with task.start():
        task.use(tag("collector", writes="batch")(lambda ctx: None)).use(learn).run()
"""


def test_a_stalled_run_says_who_waits_for_whom_and_each_node_has_a_log():
    Path("stuck.py").write_text(STUCK)
    flags = ["--parallel-workers", 2, "--heartbeat-timeout", 1, "--run-dir", "run"]
    with started(DITASK, "-m", "stuck.collector", *flags) as process:
        lines = [process.stderr.readline() for _ in range(4)]
        process.terminate()
        process.communicate(timeout=20)
    assert process.returncode == 143
    assert lines[0] == "[node 1] collecting\n"
    assert lines[2:] == [
        "  node 0 waits for node 1: the collector's reply\n",
        "  node 1 is in the middleware collect (collector)\n",
    ]
    assert re.search(
        r"(?s)pid.*listening on ipc.* collecting\n.*main interrupted", Path("run/logs/node-1.log").read_text()
    )
    assert "collecting" not in Path("run/logs/node-0.log").read_text()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_interrupt_stops_at_once(workers):
    Path("stuck.py").write_text(STUCK)
    with started(DITASK, "-m", "stuck.learner", "--parallel-workers", workers, "--run-dir", "run") as process:
        assert process.stdout.readline() == "learning\n"
        os.killpg(process.pid, signal.SIGINT)
        assert "Interrupt again" in process.stderr.readline()
        time.sleep(0.3)  # any sooner, and it counts as the first one's echo
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=5)
    assert (process.returncode, read_json("run/summary.json")["status"]) == (130, "interrupted")


def test_a_frozen_node_does_not_outlive_a_killed_launcher():
    Path("stuck.py").write_text(STUCK)
    with started(DITASK, "-m", "stuck.learner", "--parallel-workers", 2, "--run-dir", "run") as process:
        assert process.stdout.readline() == "learning\n"
        os.kill(read_json("run/nodes.json")[1]["pid"], signal.SIGSTOP)
        process.kill()
        process.communicate(timeout=20)
    assert process.returncode == -9


SLOW_START = """
import os, sys, threading
print("importing", flush=True)
threading.Event().wait()
"""


MISSES_A_SIGNAL = """
import signal, time

theirs = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, theirs))
print("importing", flush=True)
time.sleep(100)
"""


def test_a_node_that_misses_the_signal_gets_it_again():
    Path("own.py").write_text(MISSES_A_SIGNAL)
    Path("torch.py").write_text("raise ImportError('not needed here')")
    with started(DITASK, "-m", "own.main", "--node-ids", 0, env={"PYTHONPATH": f".:{ROOT}"}) as process:
        assert process.stdout.readline() == "importing\n"
        process.terminate()
        process.communicate(timeout=20)
    assert process.returncode == 143


@pytest.mark.parametrize("stage", ["the server's imports", "the user's imports"])
@pytest.mark.parametrize(("signum", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_during_start_up_leaves_nothing(stage, signum, code):
    Path("slow").mkdir()
    Path("slow", "torch.py" if "server" in stage else "own.py").write_text(SLOW_START)
    if "user" in stage:
        Path("slow/torch.py").write_text("raise ImportError('not needed here')")
    env = {"PYTHONPATH": f"slow:{ROOT}", **({"DITASK_START_METHOD": ""} if "server" in stage else {})}
    with started(DITASK, "-m", "own.main", "--parallel-workers", 4, env=env) as process:
        assert process.stdout.readline() == "importing\n"
        (os.killpg if signum == signal.SIGINT else os.kill)(process.pid, signum)
        stderr = process.communicate(timeout=20)[1]
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr


SLOW_CLOSE = """
import os, pathlib, time
from tests.toys import Counting

class Env(Counting):
    in_the_run = False
    def reset(self, *, seed=None, options=None):
        self.in_the_run |= bool(seed)  # the probe's seed is 0
        return super().reset(seed=seed)
    def close(self):
        if self.in_the_run:
            time.sleep(2)
            pathlib.Path(f"closed-{os.getpid()}-{id(self)}").touch()
"""


@pytest.mark.parametrize(("end", "code"), [("success", 0), ("error", 1), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_slow_close_completes_however_the_run_ends(end, code):
    Path("slow.py").write_text(SLOW_CLOSE)
    settings = {"env.num": 2, "env.eval_num": 1, "collect.n_sample": 64, "max_env_step": 64 if code == 0 else 1e9}
    flags = [f"--set={key}={value}" for key, value in {**settings, "eval.every": "null"}.items()]
    with started(DITASK, "train", "ppo", "--env=slow:Env", *flags, "--parallel-workers=3", "--run-dir=run") as process:
        assert any("steps" in line for line in process.stderr)
        if end == "error":
            os.kill(read_json("run/nodes.json")[0]["pid"], signal.SIGKILL)
        elif end != "success":
            process.send_signal(end)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == code, stderr
    assert len(list(Path().glob("closed-*"))) == 3


def test_fast_collectors_do_not_pile_up_before_a_slow_learner():
    def main():
        seen, me = [], psutil.Process()

        def collect(ctx):
            ctx.batch = os.urandom(2**22)

        def learn(ctx):
            time.sleep(0.2)
            seen.append((me.memory_info().rss, me.num_fds()))

        collect.lag = 1
        two_roles(learn, collect, steps=15)
        return seen

    memory, descriptors = zip(*Parallel.runner(4)(main)[0], strict=True)
    assert max(memory[5:]) - max(memory[:5]) < 25e6  # a round of replies is 12 MB
    assert len(set(descriptors)) == 1


def test_tickets_that_stop_reaching_a_collector_fail_the_run():
    def learn(ctx):
        if ctx.total_step == 3:
            router.current_router()._peers[2].outlet.close()

    with pytest.raises(NodeError, match="lost its link"):
        Parallel.runner(3)(two_roles, learn, lambda ctx: None, steps=10**9)


def test_a_crash_on_another_thread_shows_that_threads_stack():
    def crash():
        ctypes.string_at(0)

    def main():
        threading.Thread(target=crash).start()
        threading.Event().wait()

    with pytest.raises(NodeError, match=r"(?s)node 0 was killed by SIGSEGV.*in crash"):
        Parallel.runner(1)(main)


def test_a_failure_is_in_the_nodes_log():
    Path("own.py").write_text(STUCK.replace("threading.Event().wait()", "import ctypes; ctypes.string_at(0)"))
    ditask("-m", "own.collector", "--parallel-workers", 2, "--run-dir", "run", code=1)
    assert "SIGSEGV in the middleware collect" in Path("run/logs/node-1.log").read_text()


CELLS = [
    "import ding_like, psutil\nfrom ding_like.framework import Parallel, task",
    "class Own:\n    def __init__(self, node):\n        self.node = node\n",
    "def main(base):\n    return Own(base + task.router.node_id)\n",
    "results = [own.node for base in (10, 20) for own in Parallel.runner(2)(main, base) if isinstance(own, Own)]",
    f"hashes = {{ding_like.train({short('ppo')}, workers)['weights_sha256'] for workers in (1, 2, 1)}}",
    "print('got', results, len(hashes), psutil.Process().children())",
]
EXPECTED = "got [10, 11, 20, 21] 1 []\n"


def test_a_repl_launches_many_times():
    with started(sys.executable, "-i", stdin=True) as process:
        stdout, stderr = process.communicate("\n".join(CELLS) + "\n", timeout=100)
    assert stdout == EXPECTED, stderr


def test_a_jupyter_kernel_launches_many_times(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    messages = []
    with run_kernel() as client:
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=100, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", reply["content"]
    assert EXPECTED in "".join(message["content"].get("text", "") for message in messages)


def test_a_program_that_a_node_started_does_not_outlive_a_failed_run():
    def main():
        child = subprocess.Popen(
            [sys.executable, "-c", "print(flush=True); import time; time.sleep(100)"], stdout=subprocess.PIPE
        )
        child.stdout.readline()
        Path("pid").write_text(str(child.pid))
        os._exit(3)

    with pytest.raises(NodeError):
        Parallel.runner(1)(main)
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("pid").read_text()))
        assert psutil.wait_procs([child], 5)[0] or child.status() == psutil.STATUS_ZOMBIE
