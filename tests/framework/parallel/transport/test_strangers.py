"""Callers without the token, at a node's port and at a launcher's. Each test starts its own, on loopback."""

import os
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import psutil
import pytest

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts import accept
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.transport import acceptor, handshake, sockets
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.handshake import LAUNCHER, NODE
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.parallel.transport.signed_messages import launch_id
from ding_like.system.clock import Deadline
from ding_like.system.source_digests import own_version

TOKEN = b"token"


@contextmanager
def node(number, attach_to=()):
    board = Connections(number, launch_id(os.urandom(12), 0), "tcp://127.0.0.1:0", TOKEN)
    router = Router(board, [number], "alone", 30)
    try:
        router.shake_hands({number: board.address}, attach_to)
        yield router, board.address
    finally:
        router.close(RunError("the test is over"))


@contextmanager
def node_port():
    with node(0) as (router, address):

        def peer_gets_through():
            with node(1, [address]) as (peer, _):
                peer.send(0, "c", np.full(2**20, 7))
                return router.receive(1, "c", "an array", Deadline(30)).sum() == 7 * 2**20

        yield NODE, int(address.rpartition(":")[2]), peer_gets_through


@contextmanager
def launcher_port():
    server, joined = acceptor.listen("127.0.0.1", 0), []
    port, launch = server.getsockname()[1], Launch(1, world_size=2, ports=server.getsockname()[1])
    with closing(accept._Arrivals(launch, TOKEN, [server], joined)) as waiting:

        def peer_gets_through():
            dialled = handshake.dial(f"tcp://127.0.0.1:{port}", TOKEN, LAUNCHER)
            with closing(LauncherConnection(lambda: dialled, 30)) as connection:
                connection.send("hello", {"version": own_version(), "ids": [1], "size": 2, "roles": None, "flags": []})
                Deadline(30).wait(lambda left: waiting.receive(left) or joined)
                joined[0].close()
            return waiting.ids == [0, 1]

        yield LAUNCHER, port, peer_gets_through


both_ports = pytest.mark.parametrize("opened", [node_port, launcher_port])


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 20)


def await_hang_up(stranger):
    with suppress(ConnectionError):
        while stranger.recv(100):
            pass


@both_ports
@pytest.mark.parametrize("speaks", ["nng", "the handshake"])
def test_unfinished_messages_are_cut_off_and_take_no_memory(opened, speaks):
    chunk, me = bytes(2**20), psutil.Process()
    with opened() as (kind, port, peer_gets_through), connect(port) as first, connect(port) as second:
        before = me.memory_info().rss
        for stranger in (first, second):
            opening = b"\0SP\0\0\x50\0\0" if speaks == "nng" else kind + bytes(48)
            stranger.sendall(opening + struct.pack(">Q", 2**30))
            with pytest.raises(ConnectionError):
                list(map(stranger.sendall, [chunk] * 150))
        assert me.memory_info().rss - before < 10e6
        assert peer_gets_through()


@both_ports
def test_a_stranger_is_dropped_at_the_deadline_though_it_keeps_sending(opened, monkeypatch):
    with opened() as (kind, port, peer_gets_through):
        with monkeypatch.context() as patch:
            patch.setattr(handshake, "HANDSHAKE_S", 0.4)
            with connect(port) as silent, connect(port) as slow:
                slow.sendall(kind)
                assert len(slow.recv(100)) == 20
                sent = 0
                while not select.select([slow], [], [], 0.1)[0]:
                    sent += slow.send(b".")
                assert sent < 48  # or it was the wrong proof that ended it
                await_hang_up(silent)
        assert peer_gets_through()


@both_ports
def test_a_crowd_of_silent_strangers_holds_few_connections_and_a_peer_gets_through(opened, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_STRANGERS", 16)
    me = psutil.Process()
    with opened() as (_, port, peer_gets_through), ExitStack() as stack:
        before = me.num_fds()
        crowd = [stack.enter_context(connect(port)) for _ in range(48)]
        assert crowd[-1].recv(4)  # every one of them has been accepted
        assert me.num_fds() - before - len(crowd) <= 16
        assert peer_gets_through()


def test_more_peers_at_once_than_there_is_room_for_all_get_through(monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_STRANGERS", 2)
    with node(0) as (router, address), ExitStack() as stack, ThreadPoolExecutor(12) as threads:
        for peer, _ in list(threads.map(lambda it: stack.enter_context(node(it, [address])), range(1, 13))):
            peer.send(0, "c", peer.node_id)
        assert [router.receive(peer, "c", "its id", Deadline(30)) for peer in range(1, 13)] == list(range(1, 13))


def test_a_node_dials_again_if_the_connection_ends_between_the_handshake_and_the_link(monkeypatch):
    """As it does if a pause falls between them."""
    admit, turned_away = sockets.PullSocket._admit, []

    def not_the_first(self, timeout, connection, host):
        if turned_away:
            admit(self, timeout, connection, host)
        else:
            turned_away.append(connection.close())

    monkeypatch.setattr(sockets.PullSocket, "_admit", not_the_first)
    with node_port() as (_, _, peer_gets_through):
        assert peer_gets_through()
    assert turned_away
