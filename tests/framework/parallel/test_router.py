import gc
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ding_like.errors import RunError
from ding_like.framework.parallel.router import Router


@pytest.fixture
def network():
    routers = []
    with tempfile.TemporaryDirectory() as folder:

        def build(size, topology="mesh", present=None, timeout=30):
            addresses = [f"ipc://{folder}/{node}" for node in range(size)]
            routers.extend(Router(node, addresses, topology, timeout) for node in range(present or size))
            with ThreadPoolExecutor(size) as threads:
                list(threads.map(Router.shake_hands, routers))
            return routers

        yield build
        for router in routers:
            router.close(RunError("the test is over"))


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_bursts_from_every_node_arrive_whole_and_in_order(network, topology):
    routers = network(3, topology)

    def talk(router):
        for number in range(2000):
            router.broadcast("numbers", (number, np.full(2**17 if number % 100 == 0 else 3, number)))
        for peer in {0, 1, 2} - {router.node_id}:
            for number in range(2000):
                got, array = router.receive(peer, "numbers", "a number")
                assert got == array[0] == array[-1] == number

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(talk, routers))


def test_the_leaves_of_a_star_link_to_the_hub_alone(network):
    assert [sorted(router._outlets) for router in network(3, "star")] == [[1, 2], [0], [0]]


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
    sender._sent[1] += 1
    sender.send(1, "c", None)
    with pytest.raises(RunError, match="number 2 came from node 0 where 1 was due"):
        receiver.receive(0, "c", "news", time.monotonic() + 30)
