import ctypes
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

from ding_like.errors import NodeError, PayloadError, PipelineError, RunError, UsageError
from ding_like.framework import Parallel, tag, task
from ding_like.framework.parallel import runner
from tests.support import run

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def leaves_nothing(light_nodes, monkeypatch):
    prefix, handler = f"test{os.getpid()}", signal.getsignal(signal.SIGINT)
    monkeypatch.setitem(multiprocessing.current_process()._config, "semprefix", f"/{prefix}")
    yield
    assert psutil.Process().children(recursive=True) == []
    assert list(Path("/dev/shm").glob(f"*{prefix}*")) == []
    assert signal.getsignal(signal.SIGINT) is handler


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
        ("raise", r"(?s)node 1 \(worker\) failed: KeyError: 'oops'.*test_runner.py.*middleware work \(worker\)"),
        ("unpicklable", r"node 1 \(worker\) failed: ValueError: <unlocked"),
        ("exit", r"node 1 \(worker\) exited with code 3 in the middleware work"),
        ("kill", r"node 1 \(worker\) was killed by SIGKILL in the middleware work"),
        ("segfault", r"(?s)node 1 \(worker\) was killed by SIGSEGV in the middleware work.*test_runner.py.* in work"),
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

    with pytest.raises(RunError, match="main returned on node 1 while node 0 was waiting for its call of task"):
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
    ("options", "message"),
    [
        ({"n_parallel_workers": 0}, "number of workers"),
        ({"topology": "ring"}, "no topology 'ring'"),
        ({"roles": "a,b,c"}, "are for 3 workers"),
        ({"roles": "a,*"}, "cannot read"),
        ({"mq_type": "redis"}, "'redis' is not built"),
        ({"redis_port": 1}, "'redis' is not built"),
        ({"protocol": "ipc", "ports": 50515}, "--ports needs --protocol tcp"),
        ({"ports": 65535}, "--ports takes"),
        ({"node_ids": [1, 1]}, "--node-ids takes"),
        ({"attach_to": ["127.0.0.1:50515"]}, "such as tcp://"),
        ({"address": "127.0.0.1:50515"}, "without a port"),
        ({"heartbeat_timeout": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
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


def test_a_scripts_function_may_use_globals_that_cannot_travel():
    Path("script.py").write_text("""
import threading
from ding_like.framework import Parallel
LOCK = threading.Lock()
def main(word):
    return word, LOCK.locked()
if __name__ == "__main__":
    print(Parallel.runner(1)(main, "hi"))
""")
    assert run(sys.executable, "script.py").stdout == "[('hi', False)]\n"


def test_the_runtime_loads_without_torch():
    code = "import json, sys, ding_like.framework, ding_like.envs, ding_like.run; print(json.dumps(list(sys.modules)))"
    assert not {"torch", "treevalue"} & set(json.loads(run(sys.executable, "-c", code).stdout))


def test_ids_labels_and_default_roles():
    def main():
        with task.start(labels=["own"]):
            return task.router.node_id, task.labels, task.match_labels("node.[45]"), task.roles

    assert Parallel.runner(3, node_ids=4, labels=["given"])(main) == [
        (node, {"distributed", f"node.{node}", "own", "given"}, node < 6, {role})
        for node, role in [(4, "learner"), (5, "evaluator"), (6, "collector")]
    ]
    assert Parallel.runner(1)(lambda: Parallel().is_active) == [True]
    assert not Parallel().is_active


def test_claimed_roles_replace_the_default_layout():
    def main():
        with task.start():
            task.add_role(task.role.LEARNER if task.router.node_id == 12 else task.role.COLLECTOR)
            task.field("who", merge="list")
            task.use(tag("collector", writes="who")(lambda ctx: setattr(ctx, "who", task.router.node_id)))
            task.use(tag("learner", reads="who")(lambda ctx: None)).run(1)
            return task.has_role("learner"), task.ctx.who

    assert Parallel.runner(3, node_ids=10, topology="star")(main) == [(False, None), (False, None), (True, [10, 11])]


def test_a_launch_that_a_tagged_pipeline_cannot_use_is_refused():
    def main():
        with task.start():
            task.use(tag("boss")(lambda ctx: None)).run(1)

    with pytest.raises(PipelineError, match="--topology alone does not connect the workers"):
        Parallel.runner(2, topology="alone")(main)


def test_auto_recover_runs_main_again_up_to_the_limit():
    def main(tries):
        tries.append(1)
        with task.start():
            if task.router.node_id == 0:
                return task.wait_for("made it")[0]
            if len(tries) < 3:
                raise KeyError(f"try {len(tries)}")
            task.emit("made it", len(tries))
        return None

    assert Parallel.runner(2, auto_recover=True, max_retries=2)(main, []) == [(3,), None]
    with pytest.raises(NodeError, match="try 2"):
        Parallel.runner(2, auto_recover=True, max_retries=1)(main, [])


def test_a_port_in_use_is_a_prompt_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(NodeError, match="cannot listen on tcp://127"):
        Parallel.runner(1, ports=taken.getsockname()[1])(print)


def test_thread_pools_are_capped(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def main():
        seen = []

        def look(ctx):
            seen.append(({pool["num_threads"] for pool in threadpool_info()}, os.environ["OMP_NUM_THREADS"]))

        with task.start():
            task.use(look).run(1)
        return seen[0]

    assert Parallel.runner(4)(main) == [({1}, "1")] * 4


def die_holding_mpires_lock():
    frame = sys._getframe()
    while not hasattr(worker := frame.f_locals.get("self"), "worker_comms"):
        frame = frame.f_back
    worker.worker_comms._results_queue._cond.acquire()
    os._exit(7)


def test_a_node_that_dies_holding_mpires_lock_does_not_hang_the_launcher():
    with pytest.raises(NodeError, match="exited with code 7"):
        Parallel.runner(1)(die_holding_mpires_lock)


@pytest.mark.parametrize(
    ("source", "timeout", "message"),
    [
        ("raise RuntimeError('a broken install')", 60, "the process that imports its libraries died"),
        ("import threading; threading.Event().wait()", 1, "more than 1 s, raise --start-timeout"),
    ],
)
def test_a_library_that_does_not_load_is_told_from_a_slow_one(source, timeout, message, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("DITASK_START_METHOD", "forkserver")
    (tmp_path / "library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "library", None)
    monkeypatch.setattr(runner, "_WORTH_SHARING", ("library",))
    with pytest.raises(NodeError, match=f"node 0 did not start.*{message}"):
        Parallel.runner(2, start_timeout=timeout)(int)
    assert ("a broken install" in capfd.readouterr().err) == ("broken" in source)
