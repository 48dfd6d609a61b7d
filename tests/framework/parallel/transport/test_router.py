import gc
import os
import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from ding_like.errors import RunError
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.credentials import shared_token
from ding_like.framework.parallel.transport.introductions import Introduction, launch_id
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.parallel.transport.sockets import MAX_MESSAGE_BYTES, PushSocket
from ding_like.system.clock import Deadline

TOKEN = b"token"


@pytest.fixture
def network():
    routers = []

    def build(size, topology="mesh", present=None, timeout=30, first=0, token=TOKEN, attach_to=()):
        members, launch = range(first, first + size), launch_id(os.urandom(12), 0)
        boards = {node: Connections(node, launch, "tcp://127.0.0.1:0", token) for node in members[:present]}
        new = [Router(board, members, topology, timeout) for board in boards.values()]
        routers.extend(new)
        addresses = {node: board.address for node, board in boards.items()}
        with ThreadPoolExecutor(size) as threads:
            list(threads.map(lambda router: router.shake_hands(addresses, attach_to), new))
        return new

    yield build
    for router in routers:
        router.close(RunError("the test is over"))


def address_of(router):
    return router._connections.address


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_bursts_from_every_node_arrive_whole_and_in_order(network, topology):
    routers = network(3, topology)

    def talk(router):
        for number in range(2000):
            router.tell_members("numbers", (number, np.full(2**17 if number % 100 == 0 else 3, number)))
        for peer in {0, 1, 2} - {router.node_id}:
            for number in range(2000):
                got, array = router.receive(peer, "numbers", "a number")
                assert got == array[0] == array[-1] == number

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(talk, routers))


def test_the_leaves_of_a_star_link_to_the_hub_alone(network):
    assert [[node for node, peer in router._peers.items() if peer.outlet] for router in network(3, "star")] == [
        [1, 2],
        [0],
        [0],
    ]


def test_a_received_array_outlives_its_message(network):
    sender, receiver = network(2)
    kept = []
    for number in range(50):
        sender.send(1, "c", np.full(2**16, number))
        kept.append(receiver.receive(0, "c", "an array")[-4:])
        gc.collect(0)
    assert [part.tolist() for part in kept] == [[number] * 4 for number in range(50)]


def test_a_node_that_never_comes_is_named(network):
    with pytest.raises(RunError, match=r"gave up on node 1 .* --start-timeout"):
        network(2, present=1, timeout=0.2)


def test_a_goodbye_comes_after_earlier_messages_and_ends_every_wait(network):
    sender, receiver = network(2)
    sender.send(1, "c", "last words")
    sender.say_goodbye(None)
    with pytest.raises(RunError, match="main returned on node 0 while node 1 was waiting for news"):
        receiver.receive(0, "other", "news")
    assert receiver.receive(0, "c", "news") == "last words"


def test_a_lost_message_fails_the_run(network):
    sender, receiver = network(2)
    sender._peers[1].count()
    sender.send(1, "c", None)
    with pytest.raises(RunError, match="number 1 came from node 0 where 0 was due"):
        receiver.receive(0, "c", "news", Deadline(30))


def still_talk(sender, receiver):
    sender.send(receiver.node_id, "c", "still here")
    return receiver.receive(sender.node_id, "c", "news") == "still here"


def test_a_peer_with_another_token_is_refused_at_once_and_the_run_goes_on(network, caplog):
    routers = network(2)
    with pytest.raises(RunError, match="the same token"):
        network(1, first=7, token=b"other", attach_to=[address_of(routers[0])], timeout=100)
    assert still_talk(*routers)
    assert routers[0].peers == [1]
    assert "Refused a peer" in caplog.text


class Marks:
    def __reduce__(self):
        return Path("decoded").touch, ()


@pytest.mark.parametrize(
    "junk",
    [
        b"",
        bytes(range(256)) * 100,
        struct.pack("<IIQH", 1, 0, 1, 5).ljust(64, b"\0") + pickle.dumps(Marks()),
        Introduction(7, bytes(16), 0, 12345, False, "tcp://127.0.0.1:1").encode(),
    ],
    ids=["empty", "noise", "an envelope", "an answer to no call"],
)
def test_junk_is_refused_unread_and_the_run_goes_on(network, junk):
    routers, dropped = network(2), threading.Event()
    with closing(PushSocket(address_of(routers[0]), TOKEN, dropped.set)) as stranger:
        stranger.send(junk)
        assert dropped.wait(30)
    assert still_talk(*routers[::-1])
    assert not Path("decoded").exists()


PUSH_HANDSHAKE = b"\0SP\0\0\x50\0\0"


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n", PUSH_HANDSHAKE + struct.pack(">Q", 2 * MAX_MESSAGE_BYTES)])
def test_another_protocol_or_an_oversized_message_is_cut_off_and_the_run_goes_on(network, sent):
    routers = network(2)
    with socket.create_connection(("127.0.0.1", int(address_of(routers[0]).rpartition(":")[2])), 30) as stranger:
        stranger.sendall(sent)
        with suppress(ConnectionResetError):
            while stranger.recv(100):
                pass
    assert still_talk(*routers[::-1])


def test_an_attached_node_delivers_its_last_words_and_its_id_is_free_again(network):
    (host,) = network(1)
    for words in ("first", "second"):
        (guest,) = network(1, first=7, attach_to=[address_of(host)])
        guest.send(0, "c", (words, np.zeros(2**20)))
        guest.say_goodbye(None)
        guest.close(RunError("done"))
        assert host.receive(7, "c", "news")[0] == words
        host.send(7, "c", "to a node that has left")
    assert host.failure is None


def test_an_attached_node_that_vanishes_fails_the_run(network):
    (host,), failed = network(1), threading.Event()
    host.on_failure = lambda failure: failed.set()
    (guest,) = network(1, first=7, attach_to=[address_of(host)])
    guest.close(RunError("gone"))
    assert failed.wait(30)
    assert "lost its link to node 7" in str(host.failure)


def test_a_duplicate_node_id_is_refused(network):
    routers = network(2)
    with pytest.raises(RunError, match="two nodes have the id 1"):
        network(1, first=1, attach_to=[address_of(routers[0])])
    assert still_talk(*routers)


def test_the_token_file_is_private_and_made_once(monkeypatch, tmp_path):
    monkeypatch.delenv("DITASK_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: shared_token(), range(4)))) == 1
    (file,) = (tmp_path / "ding_like").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
