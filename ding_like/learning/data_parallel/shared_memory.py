"""The group of learners on one host's CPU. An exchange takes them microseconds, where gloo takes a millisecond."""

import json
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ding_like.envs.buffers import shared_file
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.parallel.transport.router import Router
from ding_like.learning.data_parallel.group import Group
from ding_like.system.message_pipe import MessagePipe

SLOT_BYTES = 2**20
_SIDES = 2
"""Exchanges take turns between two sets of slots, so that one learner may write the next while another still reads."""


class SharedMemoryGroup(Group):
    def __init__(self, seat: Seat, memory: int, links: Sequence[socket.socket]) -> None:
        """The first learner has a link to each other one."""
        super().__init__(seat, torch.device("cpu"))
        self._slots = np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(_SIDES, seat.size, SLOT_BYTES)
        self._pipes = [MessagePipe(os.dup(link.fileno()), os.dup(link.fileno())) for link in links]
        self._turn = 0

    def add_up(self, vector: Tensor) -> None:
        for part, slots in self._in_parts(vector):
            slots[self.seat.rank] = part
            self._meet("their gradients")
            np.add(slots[0], slots[1], out=part)
            for slot in slots[2:]:
                part += slot

    def broadcast(self, vector: Tensor) -> None:
        for part, slots in self._in_parts(vector):
            if self.seat.rank == 0:
                slots[0] = part
            self._meet("the data")
            if self.seat.rank:
                part[:] = slots[0]

    def announce(self, value: Any) -> Any:
        """Return rank 0's plain value."""
        return json.loads(self._meet("a minibatch", json.dumps(value).encode()))

    def close(self, orderly: bool) -> None:
        for pipe in self._pipes:
            pipe.close()

    def _in_parts(self, vector: Tensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        values = vector.numpy()
        for start in range(0, len(values), size := SLOT_BYTES // values.itemsize):
            part, self._turn = values[start : start + size], self._turn + 1
            yield part, self._slots[self._turn % _SIDES].view(values.dtype)[:, : len(part)]

    def _meet(self, awaited: str, note: bytes = b"") -> bytes:
        """Wait until all learners are here, and return the first one's note. A learner's death ends the wait."""
        with self._waiting(awaited):
            if self.seat.rank:
                self._pipes[0].send(b"")
                return _received(self._pipes[0])
            for pipe in self._pipes:
                _received(pipe)
            for pipe in self._pipes:
                pipe.send(note)
        return note


def meet_on_one_host(router: Router, nodes: Sequence[int], channel: str) -> SharedMemoryGroup | None:
    """Every learner calls this. All get None, unless all can reach a socket in a private folder of the first."""
    seat = Seat(nodes.index(router.node_id), len(nodes))
    with ExitStack() as stack:
        own = stack.enter_context(socket.socket(socket.AF_UNIX))
        own.settimeout(router.start_timeout)
        if seat.rank:
            host, path = router.receive(nodes[0], channel, "its address")
            router.send(nodes[0], channel, bool(path) and host == router.host and own.connect_ex(path) == 0)
            if not router.receive(nodes[0], channel, "the other learners"):
                return None
            stack.callback(os.close, memory := socket.recv_fds(own, 1, 1)[1][0])
            return SharedMemoryGroup(seat, memory, [own])
        path = None
        with suppress(OSError):  # as when the path is too long for a socket
            own.bind(f"{stack.enter_context(tempfile.TemporaryDirectory())}/learners")
            own.listen(len(nodes))
            path = own.getsockname()
        for node in nodes[1:]:
            router.send(node, channel, [router.host, path])
        are_here = [router.receive(node, channel, "its set-up") for node in nodes[1:]]
        for node in nodes[1:]:
            router.send(node, channel, all(are_here))
        if not all(are_here):
            return None
        memory = stack.enter_context(shared_file(_SIDES * len(nodes) * SLOT_BYTES)).fileno()
        links = [stack.enter_context(own.accept()[0]) for _ in nodes[1:]]
        for link in links:
            socket.send_fds(link, [b"."], [memory])
        return SharedMemoryGroup(seat, memory, links)


def _received(pipe: MessagePipe) -> bytes:
    pipe.wait(None)
    return pipe.receive()
