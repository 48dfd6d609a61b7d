import queue
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ding_like.errors import NodeError, PayloadError
from ding_like.framework import Parallel, task
from ding_like.framework.parallel.events import bus, credits
from tests.support import DITASK, free_ports, run, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_nodes")]


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_an_untagged_pipeline_runs_whole_on_every_node_and_they_talk_by_events(topology):
    def main():
        me, heard = Parallel().node_id, []

        def talk(ctx):
            task.emit(f"to {(me + 1) % 3}", np.array([me, ctx.total_step]), note=range(me))
            (array,), keywords = task.wait_for(f"to {me}")
            heard.append((*array.tolist(), len(keywords["note"])))

        with task.start():
            task.use(talk).run(50)
        return heard

    expected = [[(sender, step, sender) for step in range(50)] for sender in (2, 0, 1)]
    assert Parallel.runner(3, topology=topology)(main) == expected


def test_one_nodes_end_ends_the_others_and_their_waits():
    def main():
        def step(ctx):
            if Parallel().node_id == 0:
                task.finish = True
            else:
                assert task.wait_for("never") is None

        with task.start():
            return task.use(step).run()["status"]

    assert Parallel.runner(3)(main) == ["finished"] * 3


def test_events_wait_for_their_first_listener():
    def main():
        heard = []
        with task.start():
            if Parallel().node_id == 0:
                for number in range(1000):
                    task.emit("number", number)
                task.emit("done")
            else:
                task.wait_for("done")
                task.on("number", heard.append)
        return heard

    assert Parallel.runner(2)(main)[1] == list(range(1000))


def test_on_once_and_off():
    always, first, dropped = [], [], []
    with task.start():
        task.on("a.b", always.append)
        task.once("a.b", first.append)
        task.on("a.b", dropped.append)
        task.off("a.*", dropped.append)
        task.emit("a.b", 1)
        task.emit("a.b", 2)
        task.emit("a.b", 3, only_remote=True)
    assert (always, first, dropped) == ([1, 2], [1], [])


def test_a_wait_times_out():
    with task.start():
        assert task.wait_for("never", 0.01) is None
        with pytest.raises(TimeoutError, match="never"):
            task.wait_for("never", 0.01, ignore_timeout_exception=False)


def test_a_listeners_exception_ends_the_run():
    def step(ctx):
        task.on("a", lambda: {}["lost"])
        task.emit("a")
        task.wait_for("never")

    with pytest.raises(KeyError, match="lost"), task.start():
        task.use(step).run()


@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_a_burst_and_large_events_to_a_slow_reader_arrive_whole_and_in_order(topology, protocol):
    def main():
        small, large, ahead = [], [], []

        def read_slowly(array):
            time.sleep(0.002)
            large.append((len(array), array.min(), array.max()))
            task.emit("read", only_remote=True)

        with task.start():
            if task.router.node_id == 1:
                task.on("read", lambda: large.append(None))
                for number in range(10_000):
                    task.emit("small", number)
                for number in range(200):
                    task.emit("large", np.full(2**20, number, np.uint8))
                    ahead.append(number - len(large))
                task.emit("done")
                return max(ahead)
            task.on("small", small.append)
            if task.router.node_id == 2:
                task.on("large", read_slowly)
            task.wait_for("done")
        return small, large

    bystander, ahead, reader = Parallel.runner(3, topology=topology, protocol=protocol)(main)
    assert bystander[0] == reader[0] == list(range(10_000))
    assert reader[1] == [(2**20, number, number) for number in range(200)]
    assert ahead < 70, "the sender must wait for the reader, which has a window of 32 MiB"


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_listeners_that_answer_8_mb_with_8_mb_do_not_deadlock(topology):
    def main():
        me, answers = task.router.node_id, queue.SimpleQueue()
        with task.start():
            task.on(f"ask {me}", lambda asker, array: task.emit(f"answer {asker}", array, only_remote=True))
            task.on(f"answer {me}", lambda array: answers.put(int(array[-1])))
            for number in range(8):
                task.emit(f"ask {(me + 1) % 3}", me, np.full(2**20, number), only_remote=True)
            got = [answers.get() for _ in range(8)]
            task.emit("done", only_remote=True)
            task.wait_for("done"), task.wait_for("done")
        return got

    assert Parallel.runner(3, topology=topology)(main) == [list(range(8))] * 3


RICH = """
import threading, torch
from dataclasses import dataclass
from ding_like.framework import Parallel, task

@dataclass
class Note:
    text: str

def main():
    torch.manual_seed(0)
    module, whole = torch.nn.Linear(300, 300), torch.arange(10.0**6)
    with task.start():
        if task.router.node_id == 0:
            grad = torch.ones(2, requires_grad=True) * 3
            task.emit("rich", grad, whole[5:7], torch.ones(1, dtype=torch.bfloat16), module, note=Note("hi"))
            threads = [threading.Thread(target=task.emit, args=("state", module.state_dict())) for _ in range(8)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            return
        (grad, part, half, theirs), keywords = task.wait_for("rich")
        assert grad.requires_grad and grad.tolist() == [3, 3] and half.dtype == torch.bfloat16
        assert part.add_(1).tolist() == [6, 7] and part.untyped_storage().nbytes() == 8
        assert torch.equal(theirs(whole[:300]), module(whole[:300])) and theirs.weight.requires_grad
        assert keywords == {"note": Note("hi")}
        for _ in range(8):
            torch.testing.assert_close(task.wait_for("state")[0][0], module.state_dict())
        print("whole")

if __name__ == "__main__":
    Parallel.runner(2)(main)
"""


def test_tensors_modules_and_a_scripts_classes_arrive_whole_from_several_threads():
    Path("rich.py").write_text(RICH)
    assert run(sys.executable, "rich.py").stdout == "whole\n"


def test_what_cannot_be_sent_fails_in_the_call_with_its_key_path():
    deep = []
    for _ in range(5000):
        deep = [deep]
    with task.start():
        with pytest.raises(PayloadError, match=r"event 'e' cannot be sent: kwargs\['a'\]\['b'\]\[1\]\.c is a lock"):
            task.emit("e", a={"b": [0, SimpleNamespace(c=threading.Lock())]})
        with pytest.raises(PayloadError, match="nested too deeply"):
            task.emit("e", deep)


def test_a_payload_is_copied_in_the_call_unless_it_stays_local():
    go, seen, array = threading.Event(), [], np.zeros(1)
    with task.start():
        task.on("hold", go.wait)
        task.on("e", seen.append)
        task.emit("hold")
        task.emit("e", array)
        task.emit("e", array, only_local=True)
        array += 1
        go.set()
    assert seen[0].tolist() == [0]
    assert seen[1] is array


def test_three_listeners_are_each_called_once():
    seen = []
    with task.start():
        for name in "abc":
            task.on("e", partial(seen.append, name))
        task.emit("e")
    assert seen == ["a", "b", "c"]


def test_events_that_nobody_wanted_are_dropped_past_the_limit_but_never_in_silence():
    def main():
        bus.HELD_BYTES = 10**6
        with task.start():
            if task.router.node_id == 0:
                task.wait_for("limit lowered")
                task.emit("small")
                for _ in range(20):
                    task.emit("large", bytes(10**5))
                task.emit("done")
            else:
                task.emit("limit lowered")
                assert task.wait_for("done") == task.wait_for("small") == ((), {})
                task.wait_for("large")

    with pytest.raises(NodeError, match="11 events 'large' were dropped"):
        Parallel.runner(2)(main)


def test_a_listener_cannot_overdraw_for_ever():
    def flood():
        while True:
            task.emit("e", bytes(10**6))

    def main():
        credits.OVERDRAFT_BYTES = 2 * credits.WINDOW_BYTES
        with task.start():
            task.on("e", print)
            task.on("flood", flood)
            task.emit("flood")
            task.wait_for("never")

    with pytest.raises(NodeError, match="Emit from a middleware"):
        Parallel.runner(1)(main)


def test_the_router_needs_no_task_and_a_node_that_has_returned_is_no_obstacle():
    def main():
        router, got = Parallel(), queue.SimpleQueue()
        if router.node_id == 1:
            for _ in range(50):
                router.emit("large", bytes(2**20))
            router.emit("word", "hello", event="any keyword")
        if router.node_id == 2:
            router.once("word", lambda *args, **kwargs: got.put((args, kwargs)))
            return got.get()
        return None

    assert Parallel.runner(3, topology="star")(main)[2] == (("hello",), {"event": "any keyword"})


def test_a_router_listeners_exception_ends_the_run():
    def main():
        Parallel().on("e", lambda: {}["lost"])
        Parallel().emit("e")
        threading.Event().wait()

    with pytest.raises(NodeError, match="KeyError: 'lost'"):
        Parallel.runner(2)(main)


def test_a_wait_ends_when_nobody_is_left_to_send():
    def main():
        return task.router.node_id or task.wait_for("never")

    assert Parallel.runner(2)(main) == [None, 1]


def test_the_smaller_max_step_ends_the_others_and_tasks_in_a_row_do_not_mix():
    def main():
        with task.start():
            task.use(lambda ctx: None).run(3 if task.router.node_id else 10**9)
        with task.start():
            task.use(lambda ctx: None).run(200)
        return task.ctx.total_step

    assert Parallel.runner(2)(main) == [199, 199]


TWO_LAUNCHERS = """
from ding_like.framework import task

def main():
    me = task.router.node_id
    with task.start():
        if me >= 2:
            task.emit("hello", me)
        heard = sorted(task.wait_for("hello" if me < 2 else "welcome")[0][0] for _ in range(2))
        if me < 2:
            task.emit("welcome", me)
        print(me, heard)
"""


def test_a_second_launcher_joins_a_first_that_starts_later():
    Path("two.py").write_text(TWO_LAUNCHERS)
    ports, common = free_ports(2), [DITASK, "-m", "two.main", "--parallel-workers", 2]
    targets = ",".join(f"tcp://127.0.0.1:{port}" for port in ports)
    with started(*common, "--topology", "alone", "--node-ids", 2, "--attach-to", targets) as second:
        first = run(*common, "--ports", ",".join(map(str, ports)), "--startup-interval", 1, "--local_rank", 0)
        out, err = second.communicate(timeout=60)
    assert second.returncode == 0, err
    assert sorted((first.stdout + out).splitlines()) == ["0 [2, 3]", "1 [2, 3]", "2 [0, 1]", "3 [0, 1]"]


def test_no_main_begins_until_all_of_its_launchers_nodes_have_attached():
    """Or an early node could see the other run through to its end, and a late one would dial it in vain."""
    Path("late.py").write_text("""
import sys, time
from pathlib import Path
from ding_like.framework import Parallel, task
from ding_like.framework.parallel.transport.router import Router

def late(router, *args, shake_hands=Router.shake_hands):
    if router.node_id == 2:
        time.sleep(1)
        Path("dialling").touch()
    shake_hands(router, *args)

def main():
    with task.start():
        if task.router.node_id == 0:
            task.wait_for("hello")
        elif task.router.node_id == 1:
            assert Path("dialling").exists()
            task.emit("hello")

Router.shake_hands = late
if __name__ == "__main__":
    Parallel.runner(**eval(sys.argv[1]))(main)
""")
    (port,) = free_ports(1)
    joining = {"n_parallel_workers": 2, "topology": "alone", "node_ids": 1, "attach_to": [f"tcp://127.0.0.1:{port}"]}
    with started(sys.executable, "late.py", {"n_parallel_workers": 1, "ports": port}) as first:
        run(sys.executable, "late.py", joining)
        said = first.communicate(timeout=60)[1]
    assert first.returncode == 0, said


def test_events_work_in_a_child_that_the_user_forks():
    Path("forks.py").write_text("""
import os
from ding_like.framework import task
def talk():
    with task.start():
        task.on("e", print)
        task.emit("e", "heard")
talk()
os.wait() if os.fork() else talk()
""")
    assert run(sys.executable, "-u", "forks.py").stdout == "heard\nheard\n"


def test_a_task_that_is_left_by_a_caught_exception_still_ends_the_others():
    def main():
        with suppress(ZeroDivisionError), task.start():
            return task.use(lambda ctx: 1 / task.router.node_id).run()["status"]
        return None

    assert Parallel.runner(2)(main) == [None, "finished"]


def test_finish_wakes_a_wait():
    def step(ctx):
        task.on("enough", lambda: setattr(task, "finish", True))
        waiting = threading.Thread(target=task.wait_for, args=["never"])
        waiting.start()
        while waiting.is_alive():
            task.emit("enough")
            waiting.join(0.01)

    with task.start():
        assert task.use(step).run()["total_step"] == 0


def test_a_listeners_exception_sets_finish_and_so_does_leaving_the_block():
    def step(ctx):
        task.on("a", lambda: {}["lost"])
        task.emit("a")
        while not task.finish:
            time.sleep(0.001)

    with pytest.raises(KeyError), task.start():
        task.use(step).run()
    with task.start():
        assert not task.finish
    assert task.finish


def test_a_wait_of_no_time_gets_an_event_that_is_here():
    def main():
        with task.start():
            task.emit("first", only_remote=True)
            task.emit("second", only_remote=True)
            task.wait_for("second")
            return task.wait_for("first", 0)

    assert Parallel.runner(2)(main) == [((), {})] * 2


def test_async_middleware_in_one_process_may_emit_before_another_waits():
    heard = []
    with task.start(async_mode=True, n_async_workers=1):
        task.use(lambda ctx: task.emit("e", ctx.total_step)).use(
            lambda ctx: heard.append(task.wait_for("e")[0][0])
        ).run(3)
    assert heard == [0, 1, 2]
