import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ding_like.system import message_pipe
from ding_like.system.message_pipe import MessagePipe

HALVES = [b"\x09\0\0", b"\x09\0\0\0\0\0\0\0half"]


@pytest.fixture
def ends():
    """Two lines, and the file through which the first writes."""
    there, back = os.pipe(), os.pipe()
    with closing(MessagePipe(back[0], there[1], 0.05)) as near, closing(MessagePipe(there[0], back[1], 0.05)) as far:
        yield near, far, there[1]


def test_a_message_of_any_length_arrives_whole():
    there, back = os.pipe(), os.pipe()
    with (
        ThreadPoolExecutor(1) as sender,
        closing(MessagePipe(back[0], there[1])) as near,
        closing(MessagePipe(there[0], back[1])) as far,
    ):
        for size in [0, 1, *range(430, 460), 3_000_000]:
            sender.submit(near.send, message := os.urandom(size))
            assert far.wait(10)
            assert far.receive() == message
            assert not far.wait(0)


@pytest.mark.parametrize("sent", [b"", *HALVES])
def test_a_message_that_is_cut_short_is_the_end(ends, sent):
    near, far, file = ends
    os.write(file, sent)
    near.close()
    assert far.wait(None)
    with pytest.raises(EOFError):
        far.receive()


@pytest.mark.parametrize("sent", HALVES)
def test_a_writer_that_freezes_in_a_message_is_given_up(ends, sent):
    _, far, file = ends
    os.write(file, sent)
    with pytest.raises(TimeoutError):
        far.receive()


def test_a_reader_that_freezes_in_a_message_is_given_up(ends):
    with pytest.raises(TimeoutError):
        ends[0].send(bytes(3_000_000))


def test_it_spins_less_and_less_for_a_slow_peer(ends, monkeypatch):
    monkeypatch.setattr(message_pipe, "SPIN_S", 0.02)
    far, spun = ends[1], set()
    monkeypatch.setattr(os, "sched_yield", lambda: spun.add(turn))
    for turn in range(200):  # noqa: B007
        assert not far.wait(0)
    assert 0 < len(spun) <= 10
