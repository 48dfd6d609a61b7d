import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ding_like.envs import line
from ding_like.envs.line import Line


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def test_a_message_of_any_length_arrives_whole(ends):
    near, far = map(Line, ends)
    with ThreadPoolExecutor(1) as sender:
        for size in [0, 1, *range(430, 460), 3_000_000]:
            sender.submit(near.send, message := os.urandom(size))
            assert far.wait(10)
            assert far.receive() == message
            assert not far.wait(0)


@pytest.mark.parametrize("sent", [b"", b"\x09\0\0", b"\x09\0\0\0\0\0\0\0half"])
def test_a_message_that_is_cut_short_is_the_end(ends, sent):
    ends[0].sendall(sent)
    ends[0].close()
    assert Line(ends[1]).wait(None)
    with pytest.raises(EOFError):
        Line(ends[1]).receive()


def test_it_spins_less_and_less_for_a_slow_peer(ends, monkeypatch):
    monkeypatch.setattr(line, "SPIN_S", 0.02)
    far, spun = Line(ends[1]), set()
    monkeypatch.setattr(os, "sched_yield", lambda: spun.add(turn))
    for turn in range(200):  # noqa: B007
        assert not far.wait(0)
    assert 0 < len(spun) <= 10
