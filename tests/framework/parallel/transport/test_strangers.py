"""Callers without the token, at a node's port and at a launcher's. Each test starts its own, on loopback."""

import os
import queue
import select
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ding_like.errors import RunError
from ding_like.framework.parallel.hosts import accept
from ding_like.framework.parallel.hosts.connection import LauncherConnection
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.transport import acceptor, sockets, tls
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.introductions import launch_id
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.parallel.transport.tls import LAUNCHER, NODE
from ding_like.framework.parallel.transport.tls_relay import plain_end
from ding_like.system.clock import Deadline
from ding_like.system.source_digests import own_version

TOKEN = b"token"
HUGE_HELLO = b"\x16\x03\x01\x40\x00\x01\x00\xff\xff"
"""The start of a TLS record of 16 KiB."""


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
            dialled = tls.dial(f"tcp://127.0.0.1:{port}", TOKEN, LAUNCHER)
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
@pytest.mark.parametrize("speaks", ["nng", "TLS"])
def test_unfinished_messages_are_cut_off_and_take_no_memory(opened, speaks):
    chunk, me = bytes(2**20), psutil.Process()
    with opened() as (_, port, peer_gets_through), connect(port) as first, connect(port) as second:
        before = me.memory_info().rss
        for stranger in (first, second):
            opening = b"\0SP\0\0\x50\0\0" if speaks == "nng" else HUGE_HELLO
            stranger.sendall(opening + struct.pack(">Q", 2**30))
            with pytest.raises(ConnectionError):
                list(map(stranger.sendall, [chunk] * 150))
        assert me.memory_info().rss - before < 10e6
        assert peer_gets_through()


@both_ports
def test_a_stranger_is_dropped_at_the_deadline_though_it_keeps_sending(opened, monkeypatch):
    with opened() as (_, port, peer_gets_through):
        with monkeypatch.context() as patch:
            patch.setattr(tls, "HANDSHAKE_S", 0.4)
            with connect(port) as silent, connect(port) as slow:
                slow.sendall(HUGE_HELLO)
                sent = 0
                while not select.select([slow], [], [], 0.1)[0]:
                    sent += slow.send(b".")
                assert sent < 48
                await_hang_up(silent)
        assert peer_gets_through()


@both_ports
def test_a_crowd_of_silent_strangers_holds_few_connections_and_a_peer_gets_through(opened, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_STRANGERS", 16)
    me = psutil.Process()
    with opened() as (_, port, peer_gets_through), ExitStack() as stack:
        before = me.num_fds()
        crowd = [stack.enter_context(connect(port)) for _ in range(48)]
        await_hang_up(crowd[31])  # to make room for the last
        assert me.num_fds() - before - len(crowd) <= 17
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


@both_ports
def test_a_caller_without_a_certificate_is_refused_though_it_accepts_the_servers(opened):
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    with opened() as (_, port, peer_gets_through), trusting.wrap_socket(connect(port)) as stranger:
        with pytest.raises(ssl.SSLError, match="certificate required"):
            stranger.recv(100)
        assert peer_gets_through()


@pytest.mark.parametrize("own_tls", ["listener", "caller"])
def test_nngs_own_tls_which_windows_uses_talks_with_the_relay(own_tls, monkeypatch):
    def opened(make, is_nngs):
        with monkeypatch.context() as patch:
            patch.setattr(sockets, "_is_screened", lambda address: not is_nngs)
            return closing(make())

    def listen():
        return sockets.PullSocket("tcp://127.0.0.1:0", TOKEN, lambda pipe: None, lambda: None, 30)

    with ExitStack() as stack:
        inlet = stack.enter_context(opened(listen, own_tls == "listener"))
        dial = partial(sockets.PushSocket, inlet.address, TOKEN, lambda: None)
        stack.enter_context(opened(dial, own_tls == "caller")).send(b"hello")
        assert inlet.receive()[1] == b"hello"


@given(st.lists(st.integers(1, 3 * 2**20), max_size=4))
@settings(max_examples=10)
def test_the_relay_carries_every_byte_both_ways_and_then_the_end(sizes):
    server, callers = acceptor.listen("127.0.0.1", 0), queue.SimpleQueue()
    address, content = f"tcp://127.0.0.1:{server.getsockname()[1]}", b"." + b"".join(map(os.urandom, sizes))

    def echo():
        with plain_end(callers.get(timeout=30)) as end:
            left = len(content)
            while left and (part := end.recv(2**16)):
                end.sendall(part)
                left -= len(part)

    accepting = closing(acceptor.Acceptor([server], TOKEN, NODE, lambda caller, host: callers.put(caller)))
    with accepting, plain_end(tls.dial(address, TOKEN, NODE)) as end, ThreadPoolExecutor(2) as threads:
        threads.submit(echo), threads.submit(end.sendall, content)
        assert b"".join(iter(lambda: end.recv(2**20), b"")) == content
