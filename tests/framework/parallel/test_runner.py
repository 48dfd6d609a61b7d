import ctypes
import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from ding_like.errors import NodeError, PayloadError, PipelineError, RunError, UsageError
from ding_like.framework import Parallel, tag, task
from tests.support import run


@pytest.fixture(autouse=True)
def leaves_nothing(light_nodes):
    me = psutil.Process()
    before = me.children(recursive=True), set(Path("/dev/shm").iterdir()), signal.getsignal(signal.SIGINT)
    yield
    assert (me.children(recursive=True), set(Path("/dev/shm").iterdir()), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_each_node_gives_its_result(method, monkeypatch):
    monkeypatch.setenv("DITASK_START_METHOD", method)

    def main(base, *, step):
        return base + step * Parallel().node_id, os.getpid(), np.random.random(), os.environ["DITASK_START_METHOD"]

    numbers, pids, draws, methods = zip(*Parallel.runner(3)(main, 10, step=2), strict=True)
    assert numbers == (10, 12, 14)
    assert len({*pids, os.getpid()}) == 4
    assert len(set(draws)) == 3
    assert set(methods) == {method}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)node 1 failed: KeyError: 'oops'.*test_runner.py.*middleware work \(worker\)"),
        ("unpicklable", "node 1 failed: ValueError: <unlocked"),
        ("exit", "node 1 exited with code 3"),
        ("kill", "node 1 was killed by SIGKILL"),
        ("segfault", r"(?s)node 1 was killed by SIGSEGV.*test_runner.py.* in work"),
    ],
)
def test_a_node_that_fails_ends_the_run_with_the_cause(fault, message):
    def main():
        @tag("worker", writes=["x"])
        def work(ctx):
            if fault == "raise":
                raise KeyError("oops")
            if fault == "unpicklable":
                raise ValueError(threading.Lock())
            if fault == "exit":
                os._exit(3)
            os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else ctypes.string_at(0)

        with task.start():
            task.use(tag("boss")(lambda ctx: None)).use(work).run()

    with pytest.raises(NodeError, match=message):
        Parallel.runner(3)(main)


def test_a_node_that_ignores_the_end_is_killed():
    def main():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with task.start():
            if Parallel().node_id:
                task.emit("deaf")
                threading.Event().wait()
            task.wait_for("deaf")
            raise KeyError("first cause")

    with pytest.raises(NodeError, match="first cause"):
        Parallel.runner(2)(main)


def test_the_others_close_their_middleware_after_a_failure(tmp_path):
    def main():
        @tag("worker")
        class Tidy:
            def __call__(self, ctx):
                task.log({"served": 1})

            def close(self):
                (tmp_path / "closed").touch()

        with task.start():
            task.use(tag("boss")(lambda ctx: 1 / (2 - ctx.total_step))).use(Tidy()).run()

    with pytest.raises(NodeError, match="ZeroDivisionError"):
        Parallel.runner(2)(main)
    assert (tmp_path / "closed").exists()


def test_a_node_that_skips_the_pipeline_is_named():
    def main():
        if Parallel().node_id == 0:
            with task.start():
                task.use(tag("boss")(lambda ctx: None)).use(tag("worker")(lambda ctx: None)).run()

    with pytest.raises(RunError, match="main returned on node 1 while node 0 was waiting for it to reach"):
        Parallel.runner(2)(main)


def test_nodes_whose_plans_differ_are_refused():
    def main():
        def extra(ctx): ...

        with task.start():
            task.use(tag("boss")(lambda ctx: None))
            if Parallel().node_id:
                task.use(extra)
            task.run(1)

    with pytest.raises(PipelineError, match=r"(?s)different plans.*extra"):
        Parallel.runner(2)(main)


def test_what_cannot_be_sent_is_refused():
    with pytest.raises(PayloadError, match="main, with its arguments"):
        Parallel.runner(2)(print, threading.Lock())
    with pytest.raises(PayloadError, match="what main returned on node"):
        Parallel.runner(2)(lambda: threading.Lock())


@pytest.mark.parametrize(
    "options", [{"n_parallel_workers": 0}, {"topology": "ring"}, {"roles": "a,b,c"}, {"roles": "a,*"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        Parallel.runner(**{"n_parallel_workers": 2, **options})


def test_two_threads_launch_at_once():
    results = {}

    def launch(name):
        results[name] = Parallel.runner(2)(lambda: name)

    threads = [threading.Thread(target=launch, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {"a": ["a", "a"], "b": ["b", "b"]}


def test_a_script_without_a_guard_is_told_to_add_one():
    Path("script.py").write_text("from ding_like.framework import Parallel\nParallel.runner(2)(print)")
    assert "if __name__ == '__main__'" in run(sys.executable, "script.py", code=1).stderr


def test_the_runtime_loads_without_torch():
    code = "import json, sys, ding_like.framework, ding_like.envs, ding_like.run; print(json.dumps(list(sys.modules)))"
    assert not {"torch", "treevalue"} & set(json.loads(run(sys.executable, "-c", code).stdout))
