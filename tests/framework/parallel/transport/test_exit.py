"""pynng frees nng when Python exits. No thread may be inside it then."""

import sys
from pathlib import Path

import pytest

from tests.support import run

SCRIPT = """
import atexit, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pynng

def report():
    frames = sys._current_frames().values()
    calls = {frame.f_code.co_qualname for frame in frames}
    names = {thread.name for thread in threading.enumerate()}
    waiting = calls & {"PullSocket.receive", "PushSocket.send"}
    print(sorted(waiting), sorted(names & {"ding_like-receive", "ding_like-drops"}))

atexit.register(report)  # it runs just before pynng's handler

from ding_like.errors import RunError
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.parallel.transport.connections import Connections

launch, protocol, closes = launch_id(bytes(12), 0), sys.argv[1], sys.argv[2] == "True"
places = ["tcp://127.0.0.1:0" if protocol == "tcp" else f"ipc://node-{node}" for node in range(2)]
boards = [Connections(node, launch, place, b"token") for node, place in enumerate(places)]
sender, receiver = routers = [Router(board, [0, 1], "mesh", 30) for board in boards]
with ThreadPoolExecutor(2) as threads:
    list(threads.map(lambda router: router.shake_hands(dict(enumerate(it.address for it in boards))), routers))

arrived = threading.Event()

def handle(node, body):
    arrived.set()
    threading.Event().wait(0.3)  # so that the receive thread is at work when main ends

def send_for_ever():
    with suppress(RunError):
        while True:
            sender.send(1, "c", bytes(2**20))

receiver.subscribers["c"] = handle
threading.Thread(target=send_for_ever, daemon=True).start()
arrived.wait()
if closes:
    for router in routers:
        router.close(RunError("the end"))
"""


@pytest.mark.parametrize(("protocol", "closes"), [("ipc", True), ("tcp", False)])
def test_every_thread_has_left_nng_before_it_is_freed(protocol, closes):
    Path("script.py").write_text(SCRIPT)
    ended = run(sys.executable, "script.py", protocol, closes, timeout=30)
    assert (ended.stdout, ended.stderr) == ("[] []\n", "")
