"""Several launchers, one run, on loopback. Each launcher is a thread here. `tests/cluster` has real hosts."""

import errno
import json
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from ding_like.errors import NodeError, PipelineError, RunError, UsageError
from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.parallel.hosts import accept, join, meeting
from ding_like.framework.parallel.hosts.agent import Agent
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.credentials import shared_token
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.framework.parallel.transport.router import Router
from ding_like.system import clock
from tests.framework.parallel.launch.test_recovery import ENDS, Adder, first_time
from tests.support import free_ports, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_nodes")]


def pair(port=None, first=(), second=(), **both):
    """The flags of a first launcher with one node, and of a second with two."""
    port = port or free_ports(1)[0]
    head = {"n_parallel_workers": 1, "world_size": 3, "ports": port, **both, **dict(first)}
    tail = {"n_parallel_workers": 2, "world_size": 3, "node_ids": 1, "topology": "alone", **both}
    return head, {**tail, "attach_to": [f"tcp://127.0.0.1:{port}"], **dict(second)}


def together(main, *launchers):
    """Each launcher's results, or its error."""
    with ThreadPoolExecutor(len(launchers)) as threads:
        runs = [threads.submit(Parallel.runner(**flags), main) for flags in launchers]
    return [run.exception() or run.result() for run in runs]


@pytest.fixture
def listening(monkeypatch):
    """Set once the first launcher's port is open."""
    opened, listen = threading.Event(), accept.listen

    def noting(*args):
        server = listen(*args)
        opened.set()
        return server

    monkeypatch.setattr(accept, "listen", noting)
    return opened


def add_up(how=None):
    seen = []
    with task.start():
        task.field("sums", merge="list")
        task.on("from", lambda rank: None)
        task.use(tag(Role.LEARNER, writes=["number"])(lambda ctx: setattr(ctx, "number", ctx.total_step)))
        task.use(Adder(how, 0)).use(tag(Role.LEARNER, reads=["sums"])(lambda ctx: seen.append(ctx.sums)))
        task.run(12 if how else 3)
    return seen or task.router.node_id


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_two_launchers_make_one_run(topology):
    assert together(add_up, *pair(first={"topology": topology})) == [[[[0, 0], [1, 1], [3, 3]]], [1, 2]]


def test_the_launcher_that_attaches_may_start_first(monkeypatch):
    head, tail = pair()
    was_refused, dial = threading.Event(), socket.create_connection

    def noting(*args):
        try:
            return dial(*args)
        except ConnectionRefusedError:
            was_refused.set()
            raise

    monkeypatch.setattr(socket, "create_connection", noting)
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(Parallel.runner(**tail), add_up)
        assert was_refused.wait(30)
        assert Parallel.runner(**head)(add_up) == [[[0, 0], [1, 1], [3, 3]]]
    assert early.result() == [1, 2]


def test_the_lead_may_be_on_a_launcher_that_attaches():
    first, second = together(add_up, *pair(first={"roles": "collector,learner,collector"}))
    assert (first, second) == ([0], [[[0, 0], [1, 1], [3, 3]], 2])


def test_another_launchers_node_is_replaced():
    first, _ = together(lambda: add_up("kill"), *pair(first={"auto_recover": True}))
    assert first == [[[sum(range(step + 1))] * 2 for step in range(12)]]
    assert len(list(Path().glob("lost-*"))) == 3


@pytest.mark.parametrize(
    ("how", "said"), [("raise", "ZeroDivisionError"), ("kill", "SIGKILL"), ("freeze", "no sign of life")]
)
def test_every_launcher_reports_the_first_cause(how, said):
    def main():
        with task.start():
            task.use(tag(Role.LEARNER)(lambda ctx: None))
            task.use(tag(Role.COLLECTOR)(lambda ctx: task.seat.rank and ENDS[how]()))
            task.run(3)

    for error in together(main, *pair(heartbeat_timeout=3)):
        assert isinstance(error, NodeError)
        assert str(error).startswith("node 2 (collector) on 127.0.0.1 ")
        assert said in str(error)


@pytest.mark.parametrize("step", ["SignalWakeup", "LocalNodes", "Agent._obey"])
def test_a_launcher_that_fails_by_itself_tells_the_first_why(monkeypatch, step):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(f"ding_like.framework.parallel.hosts.agent.{step}", fail)
    first, second = together(add_up, *pair())
    assert isinstance(second, OSError)
    assert str(first).endswith("is lost with its launcher: it failed with OSError: [Errno 24] Too many open files.")


def with_a_stuck_launcher(monkeypatch, method, when):
    """What the first launcher gives, while the second stands in that method of its agent."""
    head, tail = pair(start_timeout=60)
    first_is_over, real = threading.Event(), getattr(Agent, method)

    def stuck(self, *args, **kwargs):
        if when(*args) and not first_is_over.is_set():
            assert self._connection._take_by.seconds == 120
            self._connection.promise_to_take(0.5)
            assert first_is_over.wait(100)
        return real(self, *args, **kwargs)

    monkeypatch.setattr(Agent, method, stuck)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(Parallel.runner(**flags), add_up) for flags in (head, tail))
        first.add_done_callback(lambda _: first_is_over.set())
    assert "it has given up on this launcher, which was stuck for 0.5 s, in Agent." in str(second.exception())
    return first.exception() or first.result()


@contextmanager
def unconnected():
    """It takes its holder for stuck at the third beat. The test draws the beats."""

    def never_connected():
        assert over.wait(30)
        raise ConnectionError

    def next_kind():
        read.return_value += 0.01
        return pickle.loads(connection._next_frame()[8:])[0]

    over = threading.Event()
    with mock.patch.object(clock._clock, "read", return_value=0.0) as read:
        connection = LauncherConnection(never_connected, 0.1)
        connection._next_frame()
        connection.promise_to_take(0.025)
        yield connection, lambda count: [next_kind() for _ in range(count)]
    over.set()
    connection.close()


def test_a_launcher_that_looks_up_in_time_is_never_stuck():
    with unconnected() as (connection, next_kinds):
        for _ in range(3):
            assert next_kinds(2) == ["beat", "beat"]
            assert not list(connection.take())
        assert next_kinds(3) == ["beat", "beat", "lost"]


def test_a_launcher_that_works_through_a_backlog_is_never_stuck():
    with unconnected() as (connection, next_kinds):
        connection._inbox.extend([("keep", None)] * 3)
        assert [next_kinds(2) for _ in connection.take()] == [["beat", "beat"]] * 3


def test_a_launcher_that_is_stuck_in_the_run_ends_it(monkeypatch):
    error = with_a_stuck_launcher(monkeypatch, "_report", lambda news: news.kind == "returned")
    assert isinstance(error, NodeError)
    assert "on 127.0.0.1 is lost with its launcher: it has been stuck for 0.5 s, in Agent._relay at " in str(error)


def test_a_launcher_that_is_stuck_after_the_run_does_not_hold_the_first(monkeypatch, caplog):
    assert with_a_stuck_launcher(monkeypatch, "_end", lambda: True) == [[[0, 0], [1, 1], [3, 3]]]
    assert "on 127.0.0.1 is lost with its launcher: it has been stuck for 0.5 s" in caplog.text


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({"node_ids": 0}, "two nodes have the id 0"),
        ({"world_size": 4}, "has --world-size 4, and the first has 3"),
        ({"auto_recover": True}, "has --auto-recover, and the first does not"),
        ({"roles": "learner,collector*2"}, "other --roles"),
    ],
)
def test_launchers_that_do_not_fit_both_end_at_once(second, said):
    for error in together(add_up, *pair(second=second)):
        assert isinstance(error, RunError)
        assert said in str(error)


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(join, "own_version", lambda: "0.1 (another)")
    for error in together(add_up, *pair()):
        assert "Install the same version on every host" in str(error)


def test_other_code_of_the_users_is_refused():
    for node in range(3):
        Path(str(node)).mkdir()
        Path(str(node), "rules.py").write_bytes([b"BONUS = 1\n", b"BONUS = 1\r\n", b"BONUS = 2\n"][node])

    def main():
        sys.path.insert(0, str(Path(str(task.router.node_id)).absolute()))
        __import__("rules")
        add_up()

    for error in together(main, *pair()):
        assert isinstance(error, PipelineError)
        assert "node 2" in str(error)
        assert "different versions of the module rules" in str(error)


def test_a_missing_launcher_is_named_by_all_that_came(monkeypatch, caplog):
    monkeypatch.setattr(meeting, "_NOTICE_S", 0.2)
    for error in together(add_up, *pair(world_size=5, start_timeout=2)):
        assert "Missing: nodes 3, 4." in str(error)
    head, tail = pair(start_timeout=0.5)
    with pytest.raises(RunError, match=f"nobody answers at tcp://127.0.0.1:{head['ports']} .Connection refused"):
        Parallel.runner(**tail)(add_up)
    assert "Still waiting for launchers on port" in caplog.text
    assert "Still waiting for the first launcher, at tcp://" in caplog.text


def test_a_launcher_that_has_left_before_the_start_may_come_again(listening):
    head, tail = pair(world_size=4, start_timeout=60)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(Parallel.runner(**head), add_up)
        assert listening.wait(30)
        with pytest.raises(RunError, match="Missing: node 3"):
            Parallel.runner(**{**tail, "start_timeout": 1})(add_up)
        assert Parallel.runner(**{**tail, "n_parallel_workers": 3})(add_up) == [1, 2, 3]
    assert first.result()[0][-1] == [3, 3, 3]


def test_the_nodes_of_an_untagged_pipeline_all_hear_one_another():
    def main():
        heard = queue.SimpleQueue()
        task.router.on("hello", heard.put)
        task.router.emit("hello", task.router.node_id)
        return sorted(heard.get(timeout=30) for _ in range(2))

    assert together(main, *pair()) == [[[1, 2]], [[0, 2], [0, 1]]]


def test_nodes_that_are_lost_together_take_one_retry():
    def collect(ctx):
        if ctx.total_step == 2 and first_time(f"lost-{task.seat.rank}"):
            ENDS["kill"]()

    def main():
        with task.start():
            task.use(tag(Role.LEARNER)(lambda ctx: None)).use(tag(Role.COLLECTOR)(collect))
            return task.run(4)

    first, _ = together(main, *pair(first={"auto_recover": True, "max_retries": 1}))
    assert (first[0]["status"], len(list(Path().glob("lost-*")))) == ("finished", 2)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        errors = together(add_up, pair(port)[0]) + together(add_up, *pair(second={"ports": [port, *free_ports(1)]}))
    for error in errors:
        assert f"cannot listen on tcp://127.0.0.1:{port}" in str(error)


def test_a_wrong_token_ends_its_launcher_and_is_named_by_the_first(monkeypatch):
    monkeypatch.setattr(Launch, "choose_token", lambda launch: bytes(launch.ids))
    first, second = together(add_up, *pair(start_timeout=2))
    assert "cannot join the launcher" in str(second)
    assert "DITASK_TOKEN" in str(second)
    assert "Refused a peer on 127.0.0.1: it has another token" in str(first)


class Marks:
    def __reduce__(self):
        return Path("decoded").touch, ()


def attach_without_a_world_size(targets):
    """A node's part alone, since a launcher's short time-out would also limit the start of its processes."""
    board = Connections(1, launch_id(os.urandom(12), 0), "tcp://127.0.0.1:0", shared_token())
    router = Router(board, [1], "alone", start_timeout=1)
    try:
        router.shake_hands({1: board.address}, targets)
    finally:
        router.close(RunError("the test is over"))


def test_strangers_are_turned_away_unread_and_the_run_begins(listening):
    head, tail = pair(start_timeout=60)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(Parallel.runner(**head), add_up)
        assert listening.wait(30)
        with pytest.raises(RunError, match="gave up on the node at"):
            attach_without_a_world_size(tail["attach_to"])
        with (
            socket.create_connection(("127.0.0.1", head["ports"])),
            socket.create_connection(("127.0.0.1", head["ports"])) as loud,
        ):
            loud.sendall(b"DLK1" + bytes(48) + len(junk := pickle.dumps(Marks())).to_bytes(8, "little") + junk)
            assert Parallel.runner(**tail)(add_up) == [1, 2]
    assert first.result()[0][-1] == [3, 3]
    assert not Path("decoded").exists()


def test_a_tagged_pipeline_without_a_world_size_says_so():
    def main():
        if task.router.node_id == 0:
            with task.start():
                return task.wait_for("never", 60)
        return add_up()

    assert "Give every launcher --world-size" in str(together(main, *pair(world_size=None))[1])


SCRIPT = """
import json, sys
from ding_like.framework import Parallel, Role, tag, task

def main():
    with task.start():
        task.use(tag(Role.LEARNER)(lambda ctx: ctx.total_step == 5 and print("running", flush=True)))
        task.use(tag(Role.COLLECTOR)(lambda ctx: None))
        task.run()

if __name__ == "__main__":
    Parallel.runner(**json.loads(sys.argv[1]))(main)
"""


def test_another_script_is_refused():
    Path("first.py").write_text(SCRIPT)
    Path("second.py").write_text(SCRIPT.replace("lambda ctx: None", "lambda ctx: 1"))
    head, tail = map(json.dumps, pair())
    with started(sys.executable, "first.py", head) as first, started(sys.executable, "second.py", tail) as second:
        for launcher in (first, second):
            assert "different versions of the module __main__" in launcher.communicate(timeout=30)[1]


@pytest.mark.parametrize(("victim", "said"), [(0, "the first launcher, at tcp://"), (1, "is lost with its launcher")])
def test_a_killed_launcher_ends_the_other(victim, said):
    Path("script.py").write_text(SCRIPT)
    head, tail = ([sys.executable, "script.py", json.dumps(flags)] for flags in pair())
    with started(*head) as first, started(*tail) as second:
        assert first.stdout.readline() == "running\n"
        lost, left = (first, second) if victim == 0 else (second, first)
        os.kill(lost.pid, signal.SIGKILL)
        lost.wait()
        assert said in left.communicate(timeout=30)[1]
        assert left.returncode == 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"world_size": 1}, "from this one's 2"),
        ({"world_size": 4}, "the first launcher needs --ports"),
        ({"world_size": 2, "attach_to": ["tcp://127.0.0.1:1"]}, "leaves no node"),
        ({"world_size": 4, "ports": 1, "roles": "learner,collector"}, "are for 2 workers, but there are 4"),
        ({"advertise": "somewhere"}, "leads to --address"),
    ],
)
def test_bad_flags(flags, said):
    with pytest.raises(UsageError, match=said):
        Parallel.runner(2, **flags)
